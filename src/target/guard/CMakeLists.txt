add_library(memprobe_guard_heap OBJECT arena.cpp guarded_heap.cpp ledger.cpp platform.cpp)
target_link_libraries(memprobe_guard_heap PUBLIC memprobe_headers Threads::Threads ${CMAKE_DL_LIBS})

# A worker that runs under another detector needs these two as well.
add_library(memprobe_fault_handler STATIC fault_handler.cpp proof.cpp)
target_link_libraries(memprobe_fault_handler PUBLIC memprobe_headers ${CMAKE_DL_LIBS})
target_compile_options(memprobe_fault_handler PRIVATE -fno-sanitize=all)

add_library(memprobe-guard MODULE entry_points.cpp router.cpp fault_handler.cpp proof.cpp)
target_link_libraries(memprobe-guard PRIVATE memprobe_guard_heap)
# It serves malloc, so its thread state may not allocate, and it links no C++ runtime.
foreach(target memprobe_guard_heap memprobe-guard)
  target_compile_options(${target} PRIVATE -fno-exceptions -fno-rtti -fno-builtin -funwind-tables -ftls-model=initial-exec -fno-sanitize=all)
endforeach()
target_link_options(memprobe-guard PRIVATE -static-libgcc -fno-sanitize=all LINKER:--as-needed LINKER:-z,now)
memprobe_helper(memprobe-guard)
