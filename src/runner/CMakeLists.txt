add_library(memprobe_runner STATIC
  asan_detector.cpp call_clock.cpp compute_sanitizer.cpp detector.cpp devices.cpp elf_needs.cpp guard_detector.cpp installation.cpp interrupt.cpp library_cache.cpp machine.cpp process.cpp process_watch.cpp python_worker.cpp reproduce.cpp sanitizer_task.cpp scheduler.cpp session.cpp sweep.cpp symbols.cpp task.cpp torch_environment.cpp torch_install.cpp trial.cpp valgrind_detector.cpp worker_handle.cpp worker_pool.cpp worker_runner.cpp worker_spec.cpp)
target_link_libraries(memprobe_runner PUBLIC memprobe_os memprobe_probes )
target_include_directories(memprobe_runner SYSTEM PRIVATE ${libdw_INCLUDE_DIRS})
target_compile_definitions(memprobe_runner PUBLIC MEMPROBE_VERSION="${PROJECT_VERSION}"
  PRIVATE MEMPROBE_LIBEXEC="${MEMPROBE_LIBEXEC}" MEMPROBE_SHARE="${MEMPROBE_SHARE}")
memprobe_supervisor_layer(memprobe_runner)
