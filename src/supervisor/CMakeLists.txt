memprobe_sources(sources heap)
memprobe_sources(sources verdict process libtorch program detectors)
memprobe_sources(sources explore probes inspect engine)
memprobe_sources(sources fleet report cli)
list(FILTER sources EXCLUDE REGEX "/cli/main.cpp$")
add_library(memprobe_supervisor STATIC ${sources})
target_link_libraries(memprobe_supervisor PUBLIC memprobe_common nlohmann_json::nlohmann_json
  PRIVATE CLI11::CLI11 ${MEMPROBE_PUGIXML} ${MEMPROBE_LIBDW} ${MEMPROBE_LIBIBERTY} ${MEMPROBE_ZLIB})
target_include_directories(memprobe_supervisor SYSTEM PRIVATE ${libdw_INCLUDE_DIRS} ${MEMPROBE_PUGIXML_INCLUDE}
  ${MEMPROBE_LIBIBERTY_INCLUDE} ${MEMPROBE_PROTOZERO_INCLUDE} ${MEMPROBE_ZLIB_INCLUDE})
target_compile_definitions(memprobe_supervisor PUBLIC MEMPROBE_VERSION="${PROJECT_VERSION}"
  PRIVATE MEMPROBE_LIBEXEC="${MEMPROBE_LIBEXEC}" MEMPROBE_SHARE="${MEMPROBE_SHARE}")

memprobe_share(fit probes/fit/cards.json)

add_executable(signal-witness witness/main.cpp)
target_link_options(signal-witness PRIVATE LINKER:--as-needed)
memprobe_helper(signal-witness)

add_executable(memprobe cli/main.cpp)
target_link_libraries(memprobe PRIVATE memprobe_supervisor)
target_link_options(memprobe PRIVATE ${MEMPROBE_PRIVATE_RUNTIME} LINKER:--as-needed)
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
