#pragma once

// When the supervisor looks for holders. It goes only by what it has been told, and by no clock, so a busy machine gets
// the same looks. Their cost is counted in objects.

#include <set>

#include "memprobe/counts.h"
#include "supervisor/verdict/growth/course.h"

namespace memprobe {

struct Pause {
  PauseRecord record;
  std::vector<SiteLevel> large_sites;
};

/// The looks so far at one peak of one process.
struct PeakLooks {
  std::int64_t highest_bytes = 0;
  std::uint64_t objects = 0;  ///< that the variables led to, at the last
  std::set<std::uint32_t> seen_sites;
  std::uint32_t returns = 0;  ///< to the peak that got a look, since it last rose by enough for one
  std::uint32_t refusals = 0;
  bool missed_new_block = false;  ///< a large one was being made at the last, and so had no holder yet
};

enum class LookCause : std::uint8_t {
  none,
  // A report cannot do without these, and each comes ever more rarely.
  rise,
  return_to_peak,
  refusal,
  // These share a budget for the whole job.
  new_sites,
  finished_block,
};

constexpr bool is_optional(LookCause cause) { return cause >= LookCause::new_sites; }

/// What a look costs beside its objects.
inline constexpr std::uint64_t kObjectsPerLook = 10'000;

/// `spent_objects` went to the job's optional looks.
LookCause should_look(const PeakLooks& earlier, const Pause& pause, std::uint64_t spent_objects,
                      bool is_simulated = false);
void note_look(PeakLooks& looks, const Pause& pause, LookCause cause);
PauseAnswer answer_to(const PeakLooks& looks, const Pause& pause, LookCause cause);

/// Whether the sites that grow have changed by enough since `looked_at`, which has their growth at their last look.
bool should_look(const SiteBytes& looked_at, const SiteBytes& growing, std::int64_t tolerance_bytes);

}  // namespace memprobe
