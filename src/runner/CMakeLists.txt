add_library(memprobe_runner STATIC
  bench.cpp compute_sanitizer.cpp devices.cpp elf_needs.cpp executor.cpp follow_ups.cpp installation.cpp interrupt.cpp
  library_cache.cpp machine.cpp process.cpp python_worker.cpp reproduce.cpp second_opinions.cpp session.cpp sweep.cpp
  symbols.cpp torch_environment.cpp torch_install.cpp worker.cpp worker_pool.cpp)
target_link_libraries(memprobe_runner PUBLIC memprobe_os memprobe_probes PRIVATE Threads::Threads)
target_include_directories(memprobe_runner SYSTEM PRIVATE ${libdw_INCLUDE_DIRS})
target_compile_definitions(memprobe_runner PUBLIC MEMPROBE_VERSION="${PROJECT_VERSION}"
  PRIVATE MEMPROBE_LIBEXEC="${MEMPROBE_LIBEXEC}" MEMPROBE_SHARE="${MEMPROBE_SHARE}")
memprobe_supervisor_layer(memprobe_runner)
