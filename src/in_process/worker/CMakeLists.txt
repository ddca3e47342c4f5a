memprobe_sources(reference reference)
add_library(memprobe_reference STATIC ${reference})
target_link_libraries(memprobe_reference PUBLIC memprobe_common)
target_compile_options(memprobe_reference PRIVATE -O3)

memprobe_sources(sources .)
list(FILTER sources EXCLUDE REGEX "/reference/[^/]*$|/cuda/(cuda_gpu|without_cuda).cpp$")
add_library(memprobe_worker OBJECT ${sources})
target_link_libraries(memprobe_worker PUBLIC memprobe_reference memprobe_fault_handler memprobe_kernels)
target_include_directories(memprobe_worker SYSTEM PRIVATE ${MEMPROBE_XXHASH_INCLUDE})

# For a back end that sets itself up in Python, the same worker is a library that Python loads.
add_executable(memprobe-worker)
add_library(memprobe-hosted-worker MODULE)
foreach(form memprobe-worker memprobe-hosted-worker)
  target_link_libraries(${form} PRIVATE memprobe_worker memprobe_fault_handler memprobe_kernels)
  # A LibTorch may need a newer C++ runtime than the system's, so the worker keeps its own to itself.
  target_link_options(${form} PRIVATE ${MEMPROBE_PRIVATE_RUNTIME})
  memprobe_helper(${form})
endforeach()
# Python's process has a shared C++ runtime, whose functions must not take the place of the worker's.
target_link_options(memprobe-hosted-worker PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/hosted.map)

find_path(MEMPROBE_CUDA_INCLUDE cuda.h HINTS ENV CUDA_HOME /usr/local/cuda ${MEMPROBE_CUDA_WHEEL}
  PATH_SUFFIXES include nvidia/cu13/include
  DOC "The folder of cuda.h, from the CUDA Toolkit or NVIDIA's nvidia-cuda-runtime wheel")
if(MEMPROBE_CUDA_INCLUDE)
  target_sources(memprobe_worker PRIVATE cuda/cuda_gpu.cpp)
  target_include_directories(memprobe_worker SYSTEM PRIVATE ${MEMPROBE_CUDA_INCLUDE})
else()
  message(STATUS "cuda.h was not found, so --device cuda will be an error; set MEMPROBE_CUDA_INCLUDE")
  target_sources(memprobe_worker PRIVATE cuda/without_cuda.cpp)
endif()
