#include "supervisor/probes/run/memory_findings.h"

#include <gmock/gmock.h>

#include "supervisor/probes/run/job_findings.h"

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
  add_memory_findings({.memory = processes}, 2 << 20, result);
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

TEST(MemoryFindings, ALeakSaysHowLongTheFreeMemoryLasts) {
  const auto notes_for = [](std::int64_t mebibytes_a_second, BlockKind kind) {
    Result result;
    add_memory_findings({.memory = {growing_at(1, mebibytes_a_second, kind)}}, 2 << 20, result);
    add_job_findings({.job = {.free_bytes = std::uint64_t{9000} << 20U}}, result);
    return result.notes;
  };
  EXPECT_THAT(notes_for(3, BlockKind::tensor), testing::ElementsAre(testing::EndsWith("about 50 minutes")));
  EXPECT_THAT(notes_for(3, BlockKind::device_tensor), testing::IsEmpty());
}

TEST(MemoryFindings, OnlyGrowthThatIsNoFindingIsSaidToBeWithinTheTolerance) {
  const auto summary_for = [](std::int64_t mebibytes) {
    Result result;
    add_memory_findings({.memory = {growing_at(1, mebibytes, BlockKind::tensor)}}, 2 << 20, result);
    return result.summary;
  };
  EXPECT_EQ(summary_for(1), "growth within the tolerance");
  EXPECT_EQ(summary_for(3), "");
}

TEST(MemoryFindings, OtherPythonObjectsAreALeakBesideThem) {
  EXPECT_THAT(leaked_buffers({growing_at(1, 100, BlockKind::device_tensor), growing_at(2, 3, BlockKind::mapping)}),
              testing::ElementsAre("device-tensors", "block"));
}

}  // namespace
}  // namespace memprobe
