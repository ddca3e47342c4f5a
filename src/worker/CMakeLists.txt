add_executable(memprobe-worker
  allocators.cpp asan_heap.cpp checked_run.cpp detector_proof.cpp device_usage.cpp execution.cpp fault_handler.cpp
  gpu_memory.cpp input_watch.cpp leak_run.cpp leak_sites.cpp libtorch.cpp loading.cpp main.cpp page_lock.cpp
  piece_bytes.cpp process_usage.cpp thread_limit.cpp valgrind_heap.cpp)
target_link_libraries(memprobe-worker PRIVATE memprobe_os memprobe_reference)
target_include_directories(memprobe-worker SYSTEM PRIVATE ${xxhash_INCLUDE_DIRS})
# A LibTorch may need a newer C++ runtime than the system's, so the worker keeps its own to itself.
target_link_options(memprobe-worker PRIVATE ${MEMPROBE_PRIVATE_RUNTIME})
memprobe_helper(memprobe-worker)

find_path(MEMPROBE_CUDA_INCLUDE cuda.h HINTS ENV CUDA_HOME /usr/local/cuda ${MEMPROBE_CUDA_WHEEL} PATH_SUFFIXES include
  DOC "The folder of cuda.h, from the CUDA Toolkit or NVIDIA's nvidia-cuda-runtime wheel")
if(MEMPROBE_CUDA_INCLUDE)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS proof_kernels.ptx)
  file(READ proof_kernels.ptx ptx)
  file(CONFIGURE OUTPUT proof_kernels.h CONTENT "inline constexpr const char* kProofKernels = R\"ptx(@ptx@)ptx\";\n" @ONLY)
  target_sources(memprobe-worker PRIVATE cuda_gpu.cpp)
  target_include_directories(memprobe-worker SYSTEM PRIVATE ${MEMPROBE_CUDA_INCLUDE} ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(memprobe-worker PRIVATE fmt::fmt-header-only)
else()
  message(STATUS "cuda.h was not found, so --device cuda will be an error; set MEMPROBE_CUDA_INCLUDE")
  target_sources(memprobe-worker PRIVATE without_cuda.cpp)
endif()

memprobe_share(worker pin_batch.py)
