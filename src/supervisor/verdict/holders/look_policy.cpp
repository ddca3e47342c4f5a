#include "supervisor/verdict/holders/look_policy.h"

#include <algorithm>

namespace memprobe {
namespace {

/// A peak must rise by a hundredth for another look, and by more the more objects there are, up to doubling.
constexpr double kLeastRiseFraction = 0.01;
constexpr double kObjectsForDoubling = 400'000;
/// A simulated step takes a moment, so the looks on the way up would take most of the time.
constexpr double kRiseWhenSimulated = 1.5;
/// Two levels within this share of each other are the same.
constexpr double kSameLevelFraction = 0.005;
/// Less than this share of a peak can give no saving.
constexpr double kLeastShareOfSaving = 0.05;
/// About a second of reading.
constexpr std::uint64_t kOptionalObjects = 1'000'000;
/// A search for the largest batch that fits is refused again and again.
constexpr std::uint32_t kMostRefusalLooks = 16;
/// A leak is looked at long before it could be a finding, as its holder may be gone at the end.
constexpr double kShareOfTolerance = 0.25;
constexpr std::int64_t kLeastLookedAtBytes = 32 << 10;
constexpr double kGrowthBetweenLooks = 2;

bool has_new_sites(const PeakLooks& earlier, const Pause& pause) {
  std::int64_t bytes = 0;
  for (const SiteLevel& level : pause.large_sites) bytes += earlier.seen_sites.contains(level.site) ? 0 : level.bytes();
  return bytes >= scaled(pause.record.live_bytes, kLeastShareOfSaving);
}

}  // namespace

LookCause should_look(const PeakLooks& earlier, const Pause& pause, std::uint64_t spent_objects, bool is_simulated) {
  const PauseRecord& now = pause.record;
  if (now.reason == PauseReason::refusal)
    return earlier.refusals < kMostRefusalLooks ? LookCause::refusal : LookCause::none;
  const double worth =
      std::clamp(static_cast<double>(earlier.objects + kObjectsPerLook) / kObjectsForDoubling, kLeastRiseFraction, 1.0);
  if (now.live_bytes >= scaled(earlier.highest_bytes, 1 + worth)) {
    const bool is_on_way_up =
        now.reason != PauseReason::high_again && now.live_bytes < scaled(earlier.highest_bytes, kRiseWhenSimulated);
    return is_simulated && is_on_way_up ? LookCause::none : LookCause::rise;
  }
  const bool is_higher = now.live_bytes > scaled(earlier.highest_bytes, 1 + kSameLevelFraction);
  if (now.reason == PauseReason::high_again && (is_higher || has_new_sites(earlier, pause)))
    return LookCause::return_to_peak;
  if (spent_objects + earlier.objects >= kOptionalObjects) return LookCause::none;
  if (earlier.missed_new_block) return LookCause::finished_block;
  return has_new_sites(earlier, pause) ? LookCause::new_sites : LookCause::none;
}

void note_look(PeakLooks& looks, const Pause& pause, LookCause cause) {
  if (cause == LookCause::refusal) return void(++looks.refusals);
  looks.highest_bytes = std::max(looks.highest_bytes, pause.record.live_bytes);
  for (const SiteLevel& level : pause.large_sites) looks.seen_sites.insert(level.site);
  looks.missed_new_block = pause.record.new_block_bytes >= scaled(pause.record.live_bytes, kLeastShareOfSaving);
  if (cause == LookCause::rise) looks.returns = 0;
  if (cause == LookCause::return_to_peak) ++looks.returns;
}

/// A peak that creeps up with each step gets a look at its first return, its third, its seventh and so on. One that
/// stays is asked about now and then.
PauseAnswer answer_to(const PeakLooks& looks, const Pause& pause, LookCause cause) {
  constexpr std::uint32_t kMostDoublings = 20;
  constexpr std::uint32_t kReturnsSkippedAtRest = 15;
  const PauseRecord& now = pause.record;
  const bool is_at_rest = now.reason == PauseReason::high_again && cause == LookCause::none;
  return {std::max((1U << std::min(looks.returns, kMostDoublings)) - 1, is_at_rest ? kReturnsSkippedAtRest : 0),
          cause != LookCause::none && looks.missed_new_block};
}

bool should_look(const SiteBytes& looked_at, const SiteBytes& growing, std::int64_t tolerance_bytes) {
  std::int64_t new_bytes = 0;
  for (const auto& [site, bytes] : growing) {
    const std::int64_t earlier = looked_at.contains(site) ? looked_at.at(site) : 0;
    new_bytes += bytes >= scaled(earlier, kGrowthBetweenLooks) ? bytes - earlier : 0;
  }
  return new_bytes >= std::max({scaled(tolerance_bytes, kShareOfTolerance), kLeastLookedAtBytes,
                                scaled(total_of(growing), kLeastShareOfSaving)});
}

}  // namespace memprobe
