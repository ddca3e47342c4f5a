memprobe_sources(reference reference)
add_library(memprobe_reference STATIC ${reference})
target_link_libraries(memprobe_reference PUBLIC memprobe_common)
target_compile_options(memprobe_reference PRIVATE -O3)

memprobe_sources(sources .)
list(FILTER sources EXCLUDE REGEX "/reference/[^/]*$|/cuda/(cuda_gpu|without_cuda).cpp$")
add_executable(memprobe-worker ${sources})
target_link_libraries(memprobe-worker PRIVATE memprobe_reference memprobe_fault_handler memprobe_kernels)
target_include_directories(memprobe-worker SYSTEM PRIVATE ${MEMPROBE_XXHASH_INCLUDE})
# A LibTorch may need a newer C++ runtime than the system's, so the worker keeps its own to itself.
target_link_options(memprobe-worker PRIVATE ${MEMPROBE_PRIVATE_RUNTIME})
memprobe_helper(memprobe-worker)

find_path(MEMPROBE_CUDA_INCLUDE cuda.h HINTS ENV CUDA_HOME /usr/local/cuda ${MEMPROBE_CUDA_WHEEL}
  PATH_SUFFIXES include nvidia/cu13/include
  DOC "The folder of cuda.h, from the CUDA Toolkit or NVIDIA's nvidia-cuda-runtime wheel")
if(MEMPROBE_CUDA_INCLUDE)
  target_sources(memprobe-worker PRIVATE cuda/cuda_gpu.cpp)
  target_include_directories(memprobe-worker SYSTEM PRIVATE ${MEMPROBE_CUDA_INCLUDE})
else()
  message(STATUS "cuda.h was not found, so --device cuda will be an error; set MEMPROBE_CUDA_INCLUDE")
  target_sources(memprobe-worker PRIVATE cuda/without_cuda.cpp)
endif()
