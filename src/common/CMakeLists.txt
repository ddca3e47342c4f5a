memprobe_sources(sources base tensor protocol)
add_library(memprobe_common STATIC ${sources})
# The shared fmt would bring the system's libstdc++ into the worker, where LibTorch must be free to load its own.
target_link_libraries(memprobe_common PUBLIC memprobe_headers fmt::fmt-header-only Threads::Threads ${CMAKE_DL_LIBS}
  PRIVATE nlohmann_json::nlohmann_json)
# A fused multiply-add would give a seed other values on some CPUs.
set_source_files_properties(tensor/elements.cpp tensor/tensor_data.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off"
  SKIP_UNITY_BUILD_INCLUSION ON)
