# The operators are compiled with the adapter's flags, when the selftest first meets a LibTorch.
memprobe_share(planted planted_operators.cpp planted_pin.py planted_program.py)

foreach(alignment 8 16)
  add_library(memprobe-malloc-${alignment} MODULE planted_malloc.cpp)
  target_compile_definitions(memprobe-malloc-${alignment} PRIVATE SMALL_BLOCK_ALIGNMENT=${alignment})
  target_compile_options(memprobe-malloc-${alignment} PRIVATE -fno-builtin -fno-exceptions -fno-sanitize=all)
  target_link_options(memprobe-malloc-${alignment} PRIVATE -fno-sanitize=all LINKER:--as-needed)
  memprobe_helper(memprobe-malloc-${alignment})
endforeach()

add_library(memprobe-planted-kernels MODULE planted_launch.cpp)
target_link_libraries(memprobe-planted-kernels PRIVATE memprobe_kernels)
target_compile_options(memprobe-planted-kernels PRIVATE -fno-exceptions -fno-sanitize=all)
target_link_options(memprobe-planted-kernels PRIVATE -fno-sanitize=all LINKER:--as-needed)
memprobe_helper(memprobe-planted-kernels)
