add_library(memprobe_reference STATIC roi_align.cpp roi_sampling.cpp topk.cpp)
target_link_libraries(memprobe_reference PUBLIC memprobe_core PRIVATE fmt::fmt-header-only)
target_compile_options(memprobe_reference PRIVATE -O3)
