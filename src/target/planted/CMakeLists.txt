# The operators are compiled with the adapter's flags, when the selftest first meets a LibTorch.
memprobe_share(planted planted_operators.cpp planted_pin.py planted_program.py)

foreach(alignment 8 16)
  add_library(memprobe-malloc-${alignment} MODULE planted_malloc.cpp)
  target_compile_definitions(memprobe-malloc-${alignment} PRIVATE SMALL_BLOCK_ALIGNMENT=${alignment})
  target_compile_options(memprobe-malloc-${alignment} PRIVATE -fno-builtin -fno-exceptions -fno-sanitize=all)
  target_link_options(memprobe-malloc-${alignment} PRIVATE -fno-sanitize=all LINKER:--as-needed)
  memprobe_helper(memprobe-malloc-${alignment})
endforeach()

# The kernels are PTX, which the driver compiles for whatever GPU it has. Without nvcc, the CUDA selftest says so.
find_program(MEMPROBE_NVCC nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
if(MEMPROBE_NVCC)
  set(kernels ${PROJECT_BINARY_DIR}/${MEMPROBE_LIBEXEC}/libmemprobe-planted-kernels.so)
  add_custom_command(OUTPUT ${kernels}
    COMMAND ${CMAKE_COMMAND} -E make_directory ${PROJECT_BINARY_DIR}/${MEMPROBE_LIBEXEC}
    COMMAND ${MEMPROBE_NVCC} -shared -Xcompiler -fPIC -lineinfo -gencode arch=compute_75,code=compute_75
            ${CMAKE_CURRENT_SOURCE_DIR}/planted_kernels.cu -o ${kernels}
            || ${CMAKE_COMMAND} -E echo "nvcc failed, so the selftest will have no CUDA kernels"
    DEPENDS planted_kernels.cu VERBATIM)
  add_custom_target(memprobe-planted-kernels DEPENDS ${kernels})
  set_property(GLOBAL APPEND PROPERTY MEMPROBE_HELPERS memprobe-planted-kernels)
  install(FILES ${kernels} DESTINATION ${MEMPROBE_LIBEXEC} OPTIONAL)
endif()
