add_library(memprobe_cli STATIC
  check.cpp command_line.cpp common_options.cpp manuals.cpp output_file.cpp planning.cpp subcommands.cpp suites.cpp)
target_link_libraries(memprobe_cli PUBLIC memprobe_report memprobe_runner PRIVATE CLI11::CLI11)
memprobe_supervisor_layer(memprobe_cli)

add_executable(memprobe main.cpp)
target_link_libraries(memprobe PRIVATE memprobe_cli)
target_link_options(memprobe PRIVATE ${MEMPROBE_PRIVATE_RUNTIME} LINKER:--as-needed)
memprobe_supervisor_layer(memprobe)
set_target_properties(memprobe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
get_property(helpers GLOBAL PROPERTY MEMPROBE_HELPERS)
add_dependencies(memprobe ${helpers})
install(TARGETS memprobe DESTINATION bin)

if(MEMPROBE_TORCH)
  set(libexec ${PROJECT_BINARY_DIR}/${MEMPROBE_LIBEXEC})
  add_custom_target(memprobe_adapter ALL
    COMMAND ${CMAKE_COMMAND} -E env CXX=${CMAKE_CXX_COMPILER} $<TARGET_FILE:memprobe> prepare --torch ${MEMPROBE_TORCH}
    COMMAND ${CMAKE_COMMAND} -E create_symlink ${MEMPROBE_TORCH} ${libexec}/default-torch
    DEPENDS memprobe VERBATIM)
  install(DIRECTORY ${libexec}/adapters DESTINATION ${MEMPROBE_LIBEXEC} FILES_MATCHING PATTERN "*.so")
  install(FILES ${libexec}/default-torch DESTINATION ${MEMPROBE_LIBEXEC})
endif()
