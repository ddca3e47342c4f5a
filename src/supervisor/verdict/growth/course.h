#pragma once

// A history as the rules of memory_trend.cpp see it: its levels, its sites by line, and which of its work repeats.

#include "memprobe/growth_rule.h"
#include "supervisor/verdict/growth/levels.h"

namespace memprobe {

/// Bytes, by the id of a site.
using SiteBytes = std::map<std::uint32_t, std::int64_t>;

std::int64_t total_of(const SiteBytes& sites);

struct Rise {
  std::int64_t bytes = 0;
  double seconds = 0;
  double steps = 0;  ///< 0 where they cannot be told
  GrowthBasis basis;
};

/// The sites under one Python stack. One of them alone may have too few samples to show a trend.
struct SiteGroup {
  Levels least_bytes;
  std::vector<std::uint32_t> sites;
};

/// The last span or two may hold the freeing of everything.
inline constexpr std::size_t kSpansOfExit = 2;

/// A rise is looked for from each such part of the run on, and must last for this many of them.
inline constexpr std::size_t kPartsOfRun = 16;
inline constexpr std::size_t kLeastPartsOfRise = 4;
/// A shorter one is a leak once it has lasted this long. Each such stretch is a quarter shorter than the one before.
inline constexpr double kLeastRecentSeconds = 10;
inline constexpr std::size_t kLeastRecentSpans = 8;

struct RuledStretch {
  Stretch stretch;
  GrowthRule rule;
};

struct Course {
  explicit Course(const MemoryHistory& whole);

  [[nodiscard]] std::size_t size() const { return history.spans.size(); }
  [[nodiscard]] double progress_of(std::size_t spans) const {
    return static_cast<double>(spans * history.span_progress);
  }
  [[nodiscard]] Rise rise_over(Stretch stretch, std::int64_t bytes, GrowthRule rule) const;

  /// Whether it repeated its work often enough to be judged.
  [[nodiscard]] bool is_long_enough() const;
  /// In work that is new, every allocation is a first one, and so a step.
  [[nodiscard]] bool is_new_work_in(Stretch stretch) const;
  /// Up to the last quarter of a run may be other work, such as a final evaluation.
  [[nodiscard]] std::size_t end_of_main_work() const;
  /// Work that keeps much of what it allocates, and then gives way to other work, was loading something.
  [[nodiscard]] bool was_loading(Stretch stretch, std::int64_t rise_bytes) const;

  /// The longest first.
  [[nodiscard]] std::vector<RuledStretch> stretches_to_judge() const;
  [[nodiscard]] SiteBytes sites_growing_in(Stretch stretch) const;
  /// Gives each of the group's sites a part of the bytes, by how much it grew between two windows.
  void share_out(const SiteGroup& group, std::int64_t bytes, Stretch from, Stretch to, SiteBytes& shares) const;

  const MemoryHistory& history;
  Levels live;
  Levels kept;     ///< live bytes without what each epoch drops
  Levels gradual;  ///< and without lone steps
  Levels resident;
  Levels unaccounted;
  std::vector<SiteGroup> groups;

 private:
  [[nodiscard]] double mean_work_since(Stretch stretch) const;
  [[nodiscard]] double steps_in(Stretch stretch) const;
};

}  // namespace memprobe
