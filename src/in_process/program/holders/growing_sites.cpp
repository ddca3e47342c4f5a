#include "in_process/program/holders/growing_sites.h"

#include <algorithm>

#include "in_process/program/holders/live_blocks.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

constexpr std::uint64_t kPartsOfLeastAge = 8;
constexpr unsigned kRisesOfGrowth = 2;

struct SiteGrowth {
  std::int64_t old_bytes;
  std::int64_t highest_bytes;  ///< since they last halved
  std::int64_t walked_bytes;
  unsigned rises;
};

constinit std::int64_t first_look_nanoseconds = 0;
constinit bool is_long_run = false;
constinit std::array<SiteGrowth, kMaxCountedSites> growth_of_sites{};

std::span<SiteGrowth> all_growth() { return std::span(growth_of_sites).first(counted_sites().size()); }

/// A long run's recent past is judged too, and its steps are short beside it.
bool is_old(const LiveBlock& block) {
  return block.made_at + progress_in_history() / (is_long_run ? 4 * kPartsOfLeastAge : kPartsOfLeastAge) <=
         progress_ever();
}

/// As with `torch.cat` in a loop, or a list's own array.
bool may_replace_one_block(const CountedSite& site) {
  return site.kind < BlockKind::copied && site.sent_bytes > 0 && site.sent_bytes <= 2 * site.block_bytes;
}

}  // namespace

Growth look_at_growth() {
  if (first_look_nanoseconds == 0) first_look_nanoseconds = now_nanoseconds();
  is_long_run = static_cast<double>(now_nanoseconds() - first_look_nanoseconds) / 1e9 > 4 * kLeastRecentSeconds;
  for (SiteGrowth& site : all_growth()) site.old_bytes = 0;
  visit_live_blocks([](const LiveBlock& block) {
    growth_of_sites[number_of(*block.site)].old_bytes += is_old(block) ? block.bytes : 0;
  });
  Growth growth{};
  for (const CountedSite& counted : counted_sites()) {
    SiteGrowth& site = growth_of_sites[number_of(counted)];
    if (may_replace_one_block(counted)) site.old_bytes = counted.sent_bytes;
    if (2 * site.old_bytes < site.highest_bytes) site = {site.old_bytes, site.old_bytes};
    if (site.old_bytes > site.highest_bytes) ++site.rises;
    site.highest_bytes = std::max(site.highest_bytes, site.old_bytes);
    if (site.rises < kRisesOfGrowth) continue;
    growth.bytes += site.old_bytes;
    if (site.old_bytes >= 2 * site.walked_bytes) growth.new_bytes += site.old_bytes - site.walked_bytes;
  }
  return 2 * progress_in_history() >= kLeastProgress ? growth : Growth{};
}

void note_walk_for_growth() {
  for (SiteGrowth& site : all_growth()) site.walked_bytes = site.rises < kRisesOfGrowth ? 0 : site.old_bytes;
}

bool is_part_of_growth(const LiveBlock& block) {
  return growth_of_sites[number_of(*block.site)].rises >= kRisesOfGrowth &&
         (is_old(block) || may_replace_one_block(*block.site));
}

void forget_growth_of_sites() {
  first_look_nanoseconds = 0;
  if (progress_ever() != 0) std::ranges::fill(all_growth(), SiteGrowth{});
}

}  // namespace memprobe::guard
