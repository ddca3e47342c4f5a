add_library(memprobe_fleet STATIC comparison.cpp fleet.cpp leftovers.cpp report_stream.cpp sources.cpp weak_passes.cpp)
target_link_libraries(memprobe_fleet PUBLIC memprobe_os fmt::fmt-header-only PRIVATE nlohmann_json::nlohmann_json Threads::Threads)
