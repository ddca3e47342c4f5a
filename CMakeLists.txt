cmake_minimum_required(VERSION 3.22)
project(memprobe VERSION 0.4.0 DESCRIPTION "Finds memory faults and leaks in PyTorch, and explains its memory use" LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(C CXX)
endif()
if(NOT CMAKE_CXX_COMPILER OR (CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11))
  unset(CMAKE_CXX_COMPILER CACHE)
  message(FATAL_ERROR "Building memprobe needs a C++20 compiler, such as g++ 11 or newer. Install it, or name it in CXX.")
endif()

option(MEMPROBE_TESTS "Build the tests" OFF)
option(MEMPROBE_WERROR "Treat compiler warnings as errors" OFF)
set(MEMPROBE_SANITIZE "" CACHE STRING "What to give -fsanitize= for memprobe's own code, such as address,undefined")
set(MEMPROBE_TORCH "" CACHE PATH "A LibTorch to build the adapter for ahead of time, and to use by default")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
# Assertions stay on: a wrong verdict is worse than none.
string(REPLACE "-DNDEBUG" "" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# The time of a build, and of clang-tidy, goes into library headers. Neighbouring layers share them as one translation
# unit, so names in anonymous namespaces must differ within it.
option(CMAKE_UNITY_BUILD "Compile neighbouring files together" ON)
# Designated initialisers leave out the members that keep their defaults.
add_compile_options(-Wall -Wextra -Wshadow -Wconversion -Wno-missing-field-initializers $<$<BOOL:${MEMPROBE_WERROR}>:-Werror>)
# GCC 12 warns of an overflow that cannot happen, in the part of fmt 9 that parses a fill character.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-stringop-overflow>)

if(MEMPROBE_SANITIZE)
  add_compile_options(-g1 -ffile-prefix-map=${PROJECT_BINARY_DIR}=.
    -fsanitize=${MEMPROBE_SANITIZE} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${MEMPROBE_SANITIZE})
else()
  # A C++ runtime for an executable alone. ASan needs the shared one.
  set(MEMPROBE_PRIVATE_RUNTIME -static-libstdc++ -static-libgcc LINKER:--exclude-libs,ALL)
endif()

include(cmake/dependencies.cmake)

# The build tree has the layout of an installed one: memprobe finds its helpers relative to itself.
set(MEMPROBE_LIBEXEC libexec/memprobe)
set(MEMPROBE_SHARE share/memprobe)

# Builds a helper into libexec, and installs it there.
function(memprobe_helper target)
  set(directory ${PROJECT_BINARY_DIR}/${MEMPROBE_LIBEXEC})
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${directory} LIBRARY_OUTPUT_DIRECTORY ${directory})
  install(TARGETS ${target} DESTINATION ${MEMPROBE_LIBEXEC})
  set_property(GLOBAL APPEND PROPERTY MEMPROBE_HELPERS ${target})
endfunction()

# Copies files that memprobe compiles or runs on the user's machine into share, and installs them there.
function(memprobe_share folder)
  foreach(file ${ARGN})
    get_filename_component(name ${file} NAME)
    configure_file(${file} ${PROJECT_BINARY_DIR}/${MEMPROBE_SHARE}/${folder}/${name} COPYONLY)
    install(FILES ${file} DESTINATION ${MEMPROBE_SHARE}/${folder})
  endforeach()
endfunction()

# Adds the sources under these folders to `variable`, as one translation unit.
function(memprobe_sources variable)
  list(GET ARGN 0 first)
  get_filename_component(first ${first} ABSOLUTE)
  get_filename_component(unit ${first} NAME)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS ${patterns})
  set_source_files_properties(${found} PROPERTIES UNITY_GROUP ${unit})
  set(${variable} ${${variable}} ${found} PARENT_SCOPE)
endfunction()

file(GLOB_RECURSE layered CONFIGURE_DEPENDS src/*.h src/*.cpp include/*.h)
add_custom_command(OUTPUT layers.checked
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -P ${PROJECT_SOURCE_DIR}/cmake/check_layers.cmake
  COMMAND ${CMAKE_COMMAND} -E touch layers.checked
  DEPENDS ${layered} cmake/check_layers.cmake VERBATIM)
add_custom_target(memprobe_layers DEPENDS layers.checked)

add_library(memprobe_headers INTERFACE)
add_dependencies(memprobe_headers memprobe_layers)
target_include_directories(memprobe_headers INTERFACE include src)

foreach(folder common in_process/kernels in_process/guard in_process/program in_process/simulated_gpu in_process/adapter in_process/worker in_process/python in_process/planted supervisor)
  add_subdirectory(src/${folder})
endforeach()

set_target_properties(memprobe_common memprobe_reference memprobe_worker memprobe_supervisor PROPERTIES UNITY_BUILD_MODE GROUP)

include(cmake/packaging.cmake)

if(MEMPROBE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
