add_library(memprobe_report STATIC json.cpp repro_script.cpp text.cpp)
target_link_libraries(memprobe_report PUBLIC memprobe_os memprobe_probes)
memprobe_supervisor_layer(memprobe_report)
