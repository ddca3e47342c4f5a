find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
set(MEMPROBE_TEST_PYTHON python3 CACHE STRING "A Python that has pytest, jsonschema and numpy")

add_library(memprobe_fuzz_targets OBJECT fuzz/targets.cpp)
target_link_libraries(memprobe_fuzz_targets PUBLIC memprobe_supervisor)
if(MEMPROBE_SANITIZE MATCHES fuzzer)
  add_executable(memprobe_fuzz fuzz/libfuzzer_main.cpp)
  target_link_libraries(memprobe_fuzz PRIVATE memprobe_fuzz_targets)
  target_link_options(memprobe_fuzz PRIVATE -fsanitize=fuzzer)
else()
  target_compile_options(memprobe_fuzz_targets PRIVATE -O0)
endif()

memprobe_sources(sources common in_process supervisor)
add_executable(memprobe_tests ${sources} fuzz/corpus_test.cpp)
set_target_properties(memprobe_tests PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(memprobe_tests PRIVATE
  memprobe_fuzz_targets memprobe_reference GTest::gmock_main rapidcheck)
if(MEMPROBE_SANITIZE)
  # The library that serves malloc cannot be instrumented, but this copy of its heap can.
  get_target_property(heap_sources memprobe_guard_heap SOURCES)
  list(TRANSFORM heap_sources PREPEND ${PROJECT_SOURCE_DIR}/src/in_process/guard/)
  target_sources(memprobe_tests PRIVATE ${heap_sources})
  set_source_files_properties(${heap_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
else()
  target_link_libraries(memprobe_tests PRIVATE memprobe_guard_heap)
endif()
foreach(call mmap mremap mprotect madvise munlock)  # for in_process/guard/failing_calls.cpp
  target_link_options(memprobe_tests PRIVATE LINKER:--wrap=${call})
endforeach()
target_compile_options(memprobe_tests PRIVATE -O0)
target_compile_definitions(memprobe_tests PRIVATE MEMPROBE_FUZZ_CORPUS="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/corpus"
  MEMPROBE_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
include(GoogleTest)
gtest_discover_tests(memprobe_tests DISCOVERY_MODE PRE_TEST
  PROPERTIES TIMEOUT 300 ENVIRONMENT "RC_PARAMS=seed=1 max_success=500")

# The doubles stand for other people's code.
add_compile_options(-fno-sanitize=all)
add_link_options(-fno-sanitize=all)

# Preloaded into memprobe by the end-to-end tests, to stand for a kernel that mislocks pages or refuses threads.
foreach(double lying_mlock few_threads)
  add_library(${double} MODULE fixtures/${double}.cpp)
  target_link_libraries(${double} PRIVATE ${CMAKE_DL_LIBS})
endforeach()

add_executable(carrier fixtures/carrier.cpp)
target_link_libraries(carrier PRIVATE memprobe_headers ${CMAKE_DL_LIBS})

# Libraries to --load that need no LibTorch headers: one that registers nothing, and one that lacks a symbol of PyTorch.
add_library(no_operators MODULE fixtures/stranger.cpp)
add_library(other_torch MODULE fixtures/stranger.cpp)
target_compile_definitions(other_torch PRIVATE FOR_ANOTHER_TORCH)

if(MEMPROBE_CUDA_INCLUDE)
  # What the doubles of the driver and the runtime lack comes from the simulated GPU.
  get_target_property(stand_in memprobe-simulated-gpu SOURCES)
  list(REMOVE_ITEM stand_in job.cpp)
  list(TRANSFORM stand_in PREPEND ${PROJECT_SOURCE_DIR}/src/in_process/simulated_gpu/)
  add_library(card_without_fit SHARED fixtures/card_without_fit.cpp ${stand_in})
  set_target_properties(card_without_fit PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(card_without_fit PRIVATE memprobe_headers ${CMAKE_DL_LIBS})
  file(CONFIGURE OUTPUT card_symbols CONTENT "{ global: cu*; __cuda*; local: *; };")
  target_link_options(card_without_fit PRIVATE ${MEMPROBE_PRIVATE_RUNTIME}
    LINKER:--version-script,${CMAKE_CURRENT_BINARY_DIR}/card_symbols)
  add_library(driver_double SHARED fixtures/driver_double.cpp fixtures/gpu_model.cpp fixtures/ptx_machine.cpp)
  target_include_directories(driver_double SYSTEM PRIVATE ${MEMPROBE_CUDA_INCLUDE})
  file(CONFIGURE OUTPUT driver_symbols CONTENT "{ global: cu*; double_*; local: *; };")
  target_link_libraries(driver_double PRIVATE card_without_fit)
  target_link_options(driver_double PRIVATE ${MEMPROBE_PRIVATE_RUNTIME} LINKER:--no-as-needed
    LINKER:--version-script,${CMAKE_CURRENT_BINARY_DIR}/driver_symbols)
  set_target_properties(driver_double PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY driver UNITY_BUILD OFF)
endif()
# It is written for the whole set of headers of CUDA 13.
if(EXISTS ${MEMPROBE_CUDA_INCLUDE}/crt/host_defines.h AND EXISTS ${MEMPROBE_CUDA_INCLUDE}/cccl)
  add_library(runtime_double MODULE fixtures/runtime_double.cpp)
  target_include_directories(runtime_double SYSTEM PRIVATE ${MEMPROBE_CUDA_INCLUDE})
  target_link_libraries(runtime_double PRIVATE driver_double)
endif()

# All that the end-to-end tests need.
get_directory_property(doubles BUILDSYSTEM_TARGETS)
list(FILTER doubles EXCLUDE REGEX "^memprobe_")
add_custom_target(memprobe_e2e DEPENDS memprobe ${doubles})

file(GLOB_RECURSE end_to_end CONFIGURE_DEPENDS e2e/test_*.py)
foreach(file ${end_to_end})
  get_filename_component(name ${file} NAME_WE)
  add_test(NAME e2e.${name} COMMAND ${MEMPROBE_TEST_PYTHON} -B -m pytest -q ${file})
  set_tests_properties(e2e.${name} PROPERTIES ENVIRONMENT MEMPROBE_BINARY=$<TARGET_FILE:memprobe> TIMEOUT 1200 COST 1)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(STRINGS ${file} quick_tests REGEX "pytest\\.mark\\.quick")
  if(NOT quick_tests)
    set_tests_properties(e2e.${name} PROPERTIES LABELS slow)
  endif()
endforeach()
# The longest start first, so that no core is left idle at the end.
set_tests_properties(e2e.test_run_leaks e2e.test_back_end e2e.test_run_layers e2e.test_run_faults e2e.test_detection
  e2e.test_reproducers e2e.test_gpu_check e2e.test_fit PROPERTIES COST 2)
