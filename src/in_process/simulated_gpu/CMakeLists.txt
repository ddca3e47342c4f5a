# It declares what it needs of NVIDIA's interfaces itself, so one build serves CUDA 12 and 13. A test compares that with
# the real headers.
add_library(memprobe-simulated-gpu MODULE card.cpp cublas.cpp cudnn.cpp driver.cpp job.cpp memory.cpp nccl.cpp nvml.cpp
  other_libraries.cpp runtime.cpp)
set_target_properties(memprobe-simulated-gpu PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(memprobe-simulated-gpu PRIVATE memprobe_headers Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(memprobe-simulated-gpu PRIVATE -fno-sanitize=all)
target_link_options(memprobe-simulated-gpu PRIVATE -static-libstdc++ -static-libgcc -fno-sanitize=all
  LINKER:-soname,libcuda.so.1 LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
memprobe_helper(memprobe-simulated-gpu)

# memprobe compiles these itself, once for each LibTorch that it meets.
memprobe_share(values values/operators.cpp values/guesses.cpp values/storages.cpp values/values.h)
memprobe_share(memprobe ${PROJECT_SOURCE_DIR}/include/memprobe/simulation.h)
