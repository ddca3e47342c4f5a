#include "supervisor/probes/run/memory_findings.h"

#include <gmock/gmock.h>

namespace memprobe {
namespace {

ProcessMemory growing_at(int line, std::int64_t mebibytes, BlockKind kind) {
  const std::int64_t bytes = mebibytes << 20;
  return {.trend = {.long_enough = true, .live = Rise{bytes, 1}},
          .growing = {{.bytes = bytes,
                       .kind = kind,
                       .stack = {{.function = "_PyObject_ArenaMmap", .module = "libpython3.11.so.1.0"}},
                       .python_stack = {{.function = "train", .module = "python", .file = "/train.py", .line = line}}}},
          .curve = {MemoryPoint{}},
          .on_gpu = kind == BlockKind::device_tensor};
}

std::vector<std::string> leaked_buffers(const std::vector<ProcessMemory>& processes) {
  Result result;
  add_memory_findings(processes, 2 << 20, result);
  std::vector<std::string> names;
  names.reserve(result.findings.size());
  for (const Finding& finding : result.findings) names.push_back(finding.buffer.value_or(Buffer{}).name);
  return names;
}

TEST(MemoryFindings, ThePythonObjectsOfTensorsOnAGpuAreNoLeakOfTheirOwn) {
  const ProcessMemory device = growing_at(1, 100, BlockKind::device_tensor);
  ProcessMemory host = growing_at(1, 3, BlockKind::mapping);
  EXPECT_THAT(leaked_buffers({device, host}), testing::ElementsAre("device-tensors"));
  host.growing.push_back(growing_at(2, 1, BlockKind::mapping).growing[0]);
  EXPECT_THAT(leaked_buffers({device, host}), testing::ElementsAre("device-tensors"));
}

TEST(MemoryFindings, OtherPythonObjectsAreALeakBesideThem) {
  EXPECT_THAT(leaked_buffers({growing_at(1, 100, BlockKind::device_tensor), growing_at(2, 3, BlockKind::mapping)}),
              testing::ElementsAre("device-tensors", "block"));
}

}  // namespace
}  // namespace memprobe
