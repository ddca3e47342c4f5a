# The library that starts itself in each process of the user's command.
memprobe_sources(sources runtime python faults)
memprobe_sources(sources counting hooks)
add_library(memprobe-guard-run MODULE ../guard/entry_points.cpp device/hooks.cpp ${sources})
set_target_properties(memprobe-guard-run PROPERTIES UNITY_BUILD_MODE GROUP)
target_link_libraries(memprobe-guard-run PRIVATE memprobe_guard_heap memprobe_fault_handler)
target_link_options(memprobe-guard-run PRIVATE LINKER:--wrap=_Unwind_Find_FDE,--wrap=dl_iterate_phdr)  # see unwinder.cpp
memprobe_preloaded(memprobe-guard-run)

# These two go with compute-sanitizer, in place of the guard heap.
add_library(memprobe-device-run MODULE device/hooks.cpp device/under_sanitizer.cpp runtime/environment.cpp runtime/exec.cpp
  runtime/privileges.cpp)
target_link_libraries(memprobe-device-run PRIVATE memprobe_kernels)
memprobe_preloaded(memprobe-device-run)
add_executable(memprobe-launcher device/launcher.cpp)
target_link_libraries(memprobe-launcher PRIVATE memprobe_headers)
target_link_options(memprobe-launcher PRIVATE ${MEMPROBE_PRIVATE_RUNTIME})
memprobe_helper(memprobe-launcher)
