add_library(memprobe_report STATIC comparison_formats.cpp json.cpp junit.cpp prometheus.cpp python_literals.cpp repro_script.cpp text.cpp)
target_link_libraries(memprobe_report PUBLIC memprobe_fleet memprobe_probes PRIVATE ${MEMPROBE_PUGIXML})
memprobe_supervisor_layer(memprobe_report)
