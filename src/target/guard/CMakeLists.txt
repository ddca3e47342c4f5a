add_library(memprobe_guard_heap OBJECT address_space.cpp arena.cpp guarded_heap.cpp ledger.cpp platform.cpp
  rolling_quarantine.cpp run_quarantine.cpp)
target_link_libraries(memprobe_guard_heap PUBLIC memprobe_headers Threads::Threads ${CMAKE_DL_LIBS})

# A worker that runs under another detector needs these as well.
add_library(memprobe_fault_handler STATIC fault_handler.cpp proof.cpp signals.cpp)
target_link_libraries(memprobe_fault_handler PUBLIC memprobe_headers ${CMAKE_DL_LIBS})

# One library is for the worker, which tells it what to guard. The other starts itself in a whole program.
add_library(memprobe-guard MODULE entry_points.cpp router.cpp)
memprobe_sources(sources program leaks)
add_library(memprobe-guard-run MODULE entry_points.cpp device/hooks.cpp ${sources})
set_target_properties(memprobe-guard-run PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(target memprobe-guard memprobe-guard-run)
  target_link_libraries(${target} PRIVATE memprobe_guard_heap memprobe_fault_handler)
  target_link_options(${target} PRIVATE -static-libgcc -fno-sanitize=all LINKER:--as-needed LINKER:-z,now)
  memprobe_helper(${target})
endforeach()

# These two go with compute-sanitizer, in place of the guard heap.
add_library(memprobe-device-run MODULE device/hooks.cpp device/under_sanitizer.cpp program/exec.cpp)
target_link_libraries(memprobe-device-run PRIVATE memprobe_kernels)
target_link_options(memprobe-device-run PRIVATE -static-libgcc -fno-sanitize=all LINKER:--as-needed LINKER:-z,now)
memprobe_helper(memprobe-device-run)
add_executable(memprobe-launcher device/launcher.cpp)
target_link_libraries(memprobe-launcher PRIVATE memprobe_headers)
target_link_options(memprobe-launcher PRIVATE ${MEMPROBE_PRIVATE_RUNTIME})
memprobe_helper(memprobe-launcher)

# They serve malloc, so their thread state may not allocate, and they link no C++ runtime.
foreach(target memprobe_guard_heap memprobe_fault_handler memprobe-guard memprobe-guard-run memprobe-device-run)
  target_compile_options(${target} PRIVATE -fno-exceptions -fno-rtti -fno-builtin -funwind-tables -ftls-model=initial-exec
    -fno-sanitize=all)
endforeach()
