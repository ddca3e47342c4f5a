#include "supervisor/probes/run/peak_findings.h"

#include <gmock/gmock.h>

#include "supervisor/verdict/layers/tradeoffs.h"

namespace memprobe {
namespace {

TEST(PeakFindings, TheNoteOnPinnedMemorySpeaksOfRoundingOnlyWhereThereIsSome) {
  const auto notes_for = [](std::uint64_t rounding_bytes) {
    ProgramReport seen;
    seen.watched_processes = 1;
    seen.peak.emplace().processes.emplace_back();
    seen.pinned_bytes = 8 << 20;
    seen.pinned_rounding_bytes = rounding_bytes;
    Result result;
    add_peak_findings({}, seen, result);
    return result.notes;
  };
  EXPECT_THAT(notes_for(0), testing::ElementsAre("pinned memory took up to 8.00 MiB of the host's"));
  EXPECT_THAT(notes_for(3 << 20), testing::ElementsAre(testing::HasSubstr("3.00 MiB of that is PyTorch rounding")));
}

TEST(Tradeoffs, ForeachIsBlamedForTensorsButNotForTheKernelsThatADriverLoadsThere) {
  constexpr std::int64_t kSiteBytes = 400 << 20;
  const PeakEvidence moments{
      .peak = {.live_bytes = 2 * kSiteBytes, .sites = {{0, kSiteBytes / 1024}}},
      .sites = {{0, {}}},
      .python_stack_of = [](std::uint32_t) {
        return Stack{{"_multi_tensor_adam", "python", "/venv/site-packages/torch/optim/adam.py", 1}};
      }};
  const auto tradeoffs_for = [&](Role role) {
    std::vector<PeakSiteRecord> parts(1);
    parts[0].bytes.of(role) = kSiteBytes;
    return tradeoffs_in({moments, parts, {}, {}});
  };
  EXPECT_THAT(tradeoffs_for(Role::tensors),
              testing::ElementsAre(testing::Field(&Tradeoff::kind, TradeoffKind::foreach)));
  EXPECT_THAT(tradeoffs_for(Role::other), testing::IsEmpty());
}

}  // namespace
}  // namespace memprobe
