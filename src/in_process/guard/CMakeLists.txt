# This code serves malloc, so its thread state may not allocate, and it links no C++ runtime.
set(MEMPROBE_GUEST_OPTIONS -fno-exceptions -fno-rtti -fno-builtin -funwind-tables -ftls-model=initial-exec -fno-sanitize=all
  CACHE INTERNAL "")

function(memprobe_preloaded target)
  target_compile_options(${target} PRIVATE ${MEMPROBE_GUEST_OPTIONS})
  target_link_options(${target} PRIVATE -static-libgcc -fno-sanitize=all LINKER:--as-needed LINKER:-z,now)
  memprobe_helper(${target})
endfunction()

add_library(memprobe_guard_heap OBJECT address_space.cpp arena.cpp guarded_heap.cpp ledger.cpp platform.cpp
  rolling_quarantine.cpp run_quarantine.cpp)
target_link_libraries(memprobe_guard_heap PUBLIC memprobe_headers Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(memprobe_guard_heap PRIVATE ${MEMPROBE_GUEST_OPTIONS})

# A worker that runs under another detector needs these as well.
add_library(memprobe_fault_handler STATIC fault_handler.cpp proof.cpp signals.cpp)
target_link_libraries(memprobe_fault_handler PUBLIC memprobe_headers ${CMAKE_DL_LIBS})
target_compile_options(memprobe_fault_handler PRIVATE ${MEMPROBE_GUEST_OPTIONS})

# The worker's library, which is told what to guard.
add_library(memprobe-guard MODULE entry_points.cpp router.cpp)
target_link_libraries(memprobe-guard PRIVATE memprobe_guard_heap memprobe_fault_handler)
memprobe_preloaded(memprobe-guard)
