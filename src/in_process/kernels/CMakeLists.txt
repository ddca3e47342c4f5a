# Each PTX file becomes a string in a header.
foreach(kind Proof Planted)
  string(TOLOWER ${kind}_kernels name)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${name}.ptx)
  file(READ ${name}.ptx ptx)
  file(CONFIGURE OUTPUT ${name}.h CONTENT "#pragma once\ninline constexpr char k@kind@Kernels[] = R\"ptx(@ptx@)ptx\";\n" @ONLY)
endforeach()

add_library(memprobe_kernels INTERFACE)
target_include_directories(memprobe_kernels SYSTEM INTERFACE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(memprobe_kernels INTERFACE memprobe_headers ${CMAKE_DL_LIBS})
