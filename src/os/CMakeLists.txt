add_library(memprobe_os STATIC channel.cpp files.cpp)
target_link_libraries(memprobe_os PUBLIC memprobe_core ${CMAKE_DL_LIBS})
