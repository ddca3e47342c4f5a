#pragma once

// Tells a leak from a cache. The worker uses it to know when to stop, the supervisor to give the verdict.

#include <cstdint>

#include "memprobe/evidence.h"

namespace memprobe {

/// Keeps a Series in constant memory: when it is full, neighbouring spans merge. It allocates only when constructed.
class SeriesRecorder {
 public:
  static constexpr std::size_t kMaxSpans = 256;

  SeriesRecorder() { series_.spans.reserve(kMaxSpans); }

  /// Records the level after one more call.
  void add(std::int64_t level);
  /// Whether the next `add` completes a span.
  [[nodiscard]] bool span_ends_next() const { return calls_in_open_span_ + 1 == series_.calls_per_span; }
  [[nodiscard]] const Series& series() const { return series_; }

 private:
  Series series_;
  Span open_span_;
  std::uint64_t calls_in_open_span_ = 0;
};

enum class Trend {
  level,    ///< the second half of the calls set no new peak
  unclear,  ///< it set a peak, but in one step, or it fell back, or it has stopped since
  growing,  ///< floor and peak both rose
};

struct Growth {
  Trend trend = Trend::level;
  double per_call = 0;    ///< over the second half of the calls
  std::int64_t held = 0;  ///< after the last call
};

/// Compares the second half of the calls with the quarter before it; the first quarter is warm-up. The windows double
/// so that a container which doubles its capacity grows in each. A rate up to `tolerance_per_call` counts as level.
Growth growth_of(const Series& series, double tolerance_per_call = 0);

}  // namespace memprobe
