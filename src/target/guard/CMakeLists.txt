add_library(memprobe_guard_heap OBJECT arena.cpp guarded_heap.cpp ledger.cpp platform.cpp)
target_link_libraries(memprobe_guard_heap PUBLIC memprobe_headers Threads::Threads ${CMAKE_DL_LIBS})

# A worker that runs under another detector needs these as well.
add_library(memprobe_fault_handler STATIC fault_handler.cpp proof.cpp signals.cpp)
target_link_libraries(memprobe_fault_handler PUBLIC memprobe_headers ${CMAKE_DL_LIBS})

# One library is for the worker, which tells it what to guard. The other starts itself in a whole program.
add_library(memprobe-guard MODULE entry_points.cpp router.cpp)
memprobe_sources(sources program leaks)
add_library(memprobe-guard-run MODULE entry_points.cpp ${sources})
set_target_properties(memprobe-guard-run PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(target memprobe-guard memprobe-guard-run)
  target_link_libraries(${target} PRIVATE memprobe_guard_heap memprobe_fault_handler)
  target_link_options(${target} PRIVATE -static-libgcc -fno-sanitize=all LINKER:--as-needed LINKER:-z,now)
  memprobe_helper(${target})
endforeach()

# They serve malloc, so their thread state may not allocate, and they link no C++ runtime.
foreach(target memprobe_guard_heap memprobe_fault_handler memprobe-guard memprobe-guard-run)
  target_compile_options(${target} PRIVATE -fno-exceptions -fno-rtti -fno-builtin -funwind-tables -ftls-model=initial-exec
    -fno-sanitize=all)
endforeach()
