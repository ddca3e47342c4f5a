add_library(memprobe_guard_heap OBJECT arena.cpp guarded_heap.cpp ledger.cpp platform.cpp)
target_link_libraries(memprobe_guard_heap PUBLIC memprobe_headers Threads::Threads ${CMAKE_DL_LIBS})

add_library(memprobe-guard MODULE entry_points.cpp router.cpp)
target_link_libraries(memprobe-guard PRIVATE memprobe_guard_heap)
# It serves malloc, so its thread state may not allocate, and it links no C++ runtime.
foreach(target memprobe_guard_heap memprobe-guard)
  target_compile_options(${target} PRIVATE -fno-exceptions -fno-rtti -fno-builtin -funwind-tables -ftls-model=initial-exec -fno-sanitize=all)
endforeach()
target_link_options(memprobe-guard PRIVATE -static-libgcc -fno-sanitize=all LINKER:--as-needed LINKER:-z,now)
memprobe_helper(memprobe-guard)
