add_executable(memprobe-worker
  allocators.cpp checked_run.cpp detector_proof.cpp execution.cpp fault_handler.cpp leak_run.cpp leak_sites.cpp
  libtorch.cpp main.cpp page_lock.cpp piece_bytes.cpp process_usage.cpp)
target_link_libraries(memprobe-worker PRIVATE memprobe_os memprobe_reference)
# A LibTorch may need a newer C++ runtime than the system's, so the worker keeps its own to itself.
target_link_options(memprobe-worker PRIVATE -static-libstdc++ -static-libgcc LINKER:--exclude-libs,ALL)
memprobe_helper(memprobe-worker)

memprobe_share(worker pin_batch.py)
