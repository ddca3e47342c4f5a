#pragma once

// The shapes that a number of bytes takes over a run.

#include <array>

#include "supervisor/verdict/growth/memory_history.h"

namespace memprobe {

/// Below this there are too few samples for a site to show a shape.
inline constexpr auto kWellSampledBytes = static_cast<std::int64_t>(32 * kSampleBytes);

inline std::int64_t scaled(std::int64_t bytes, double factor) {
  return static_cast<std::int64_t>(factor * static_cast<double>(bytes));
}

/// The spans from `begin` up to `end`. The least level in one of its windows leaves out what only one step of the
/// program holds.
struct Stretch {
  static constexpr std::size_t kWindows = 4;

  std::size_t begin;
  std::size_t end;

  [[nodiscard]] std::size_t size() const { return end - begin; }
  [[nodiscard]] Stretch window(std::size_t i) const {
    return {begin + size() * i / kWindows, begin + size() * (i + 1) / kWindows};
  }
  [[nodiscard]] Stretch last_window() const { return window(kWindows - 1); }
  [[nodiscard]] Stretch later_half() const { return {begin + size() / 2, end}; }
  /// As long, where the run has room for that.
  [[nodiscard]] Stretch preceding() const { return {begin - std::min(begin, size()), begin}; }
};

std::int64_t least_in(const Levels& levels, Stretch stretch);

/// How a level changes from each window of a stretch to the next.
struct Increases {
  Increases(const Levels& levels, Stretch stretch);

  /// One increase may hold a step that happens only once, such as a late import, and is then left out.
  [[nodiscard]] std::int64_t usual() const;
  /// Over the whole stretch, at the usual rate.
  [[nodiscard]] std::int64_t rise() const { return static_cast<std::int64_t>(Stretch::kWindows) * usual(); }
  [[nodiscard]] bool starts_with_a_step() const;

  std::array<std::int64_t, Stretch::kWindows - 1> bytes{};
};

/// What is gathered in each epoch and dropped at its end only rises to where it has been, in the spans from `since`.
bool was_as_high_before(const Levels& levels, Stretch stretch, std::size_t since);

/// Whether it rose more than once, not much more slowly than before, and higher than ever.
bool keeps_growing(const Levels& site, Stretch stretch);

/// The rise over the stretch, if it is steady and lasts to its end; else 0.
std::int64_t steady_rise(const Levels& levels, Stretch stretch);

/// The first window may hold the end of a faster rise, such as that of loading, which is no part of this one's size.
Stretch after_faster_start(const Levels& levels, Stretch stretch);

/// A container that doubles its capacity grows in ever rarer steps. Returns what it holds, or 0.
std::int64_t doubling_rise(const Levels& site, Stretch run);

/// What the site has lately gained for good, if it was still gaining at `end`, steadily or in steps; else 0.
std::int64_t late_climb(const Levels& site, std::size_t end);

/// What the site gained in several steps, most of it early, and still has in `last`; else 0.
std::int64_t cached_bytes(const Levels& site, Stretch last);

/// Takes out of `live` what a site allocated in one step, such as a thread's buffer. That is no growth itself, and
/// would make a rise that has ended seem to go on.
void leave_out_lone_step(const Levels& site, Levels& live);

/// Takes out of both what the site gathers and drops before `end`, as in each epoch, and as much again after that. What
/// is left is what it keeps for good.
void leave_out_sawtooth(Levels& site, Levels& live, std::size_t end);

}  // namespace memprobe
