add_library(memprobe_core STATIC
  batch_literal.cpp bind.cpp dtype.cpp elements.cpp function_names.cpp growth.cpp names.cpp npy.cpp numbers.cpp plan_text.cpp
  shape.cpp tensor_data.cpp
  tensor_literal.cpp text.cpp wire.cpp)
# The shared fmt would bring the system's libstdc++ into the worker, where LibTorch must be free to load its own.
target_link_libraries(memprobe_core PUBLIC memprobe_headers PRIVATE fmt::fmt-header-only nlohmann_json::nlohmann_json)
# A fused multiply-add would give a seed other values on some CPUs.
set_source_files_properties(elements.cpp tensor_data.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off"
  SKIP_UNITY_BUILD_INCLUSION ON)
