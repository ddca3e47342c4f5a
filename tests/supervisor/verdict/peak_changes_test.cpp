#include "supervisor/verdict/peak_changes.h"

#include <gmock/gmock.h>

namespace memprobe {
namespace {

PeakSite tensors_at(const std::string& source, int line, std::int64_t kibibytes) {
  return {kibibytes << 10, 1, Role::tensors, {{"step", "python", "/job/train.py", line, source}}};
}

std::vector<std::int64_t> changes_in_kibibytes(std::vector<PeakSite> before, std::vector<PeakSite> now) {
  Peak peak{.sites = std::move(now)};
  add_changes({.sites = std::move(before)}, peak);
  std::vector<std::int64_t> changes;
  changes.reserve(peak.sites.size());
  for (const PeakSite& site : peak.sites) changes.push_back(site.change_bytes.value_or(-1) >> 10);
  return changes;
}

TEST(PeakChanges, ALineThatMovedOrWasEditedIsTheSameSite) {
  EXPECT_THAT(changes_in_kibibytes({tensors_at("x = f()", 3, 8192)}, {tensors_at("x = f()", 9, 8700)}),
              testing::ElementsAre(0));
  EXPECT_THAT(changes_in_kibibytes({tensors_at("x = f()", 3, 8192)}, {tensors_at("x = g()", 3, 2048)}),
              testing::ElementsAre(-6144));
}

TEST(PeakChanges, TheLargestChangeLeadsAndASiteThatIsGoneIsListed) {
  EXPECT_THAT(changes_in_kibibytes({tensors_at("x = f()", 3, 8192), tensors_at("y = g()", 4, 4096)},
                                   {tensors_at("x = f()", 3, 10240)}),
              testing::ElementsAre(-4096, 2048));
}

}  // namespace
}  // namespace memprobe
