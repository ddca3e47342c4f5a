add_library(memprobe_probes STATIC
  align.cpp case.cpp cause.cpp diagnose.cpp edges.cpp exemptions.cpp leak.cpp leak_judge.cpp obstacles.cpp op.cpp operator_judge.cpp pin.cpp
  roi_case.cpp roialign.cpp sanitizer_log.cpp selftest.cpp shrink_calls.cpp tensor_edits.cpp topk.cpp valgrind_log.cpp
  vary_calls.cpp verdict.cpp)
target_link_libraries(memprobe_probes PUBLIC memprobe_core fmt::fmt-header-only nlohmann_json::nlohmann_json PRIVATE ${MEMPROBE_PUGIXML})
memprobe_supervisor_layer(memprobe_probes)
