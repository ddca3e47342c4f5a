#include "common/base/growth.h"

#include <algorithm>
#include <span>

namespace memprobe {
namespace {

Span merged(const Span& a, const Span& b) { return {std::min(a.low, b.low), std::max(a.high, b.high)}; }

Span extent(std::span<const Span> spans) {
  Span all = spans.front();
  for (const Span& span : spans) all = merged(all, span);
  return all;
}

/// The share of the spans that rose above the one before.
double share_rising(std::span<const Span> spans) {
  std::size_t rises = 0;
  for (std::size_t i = 1; i < spans.size(); ++i) rises += spans[i].high > spans[i - 1].high ? 1 : 0;
  return static_cast<double>(rises) / static_cast<double>(std::max<std::size_t>(spans.size() - 1, 1));
}

}  // namespace

void SeriesRecorder::add(std::int64_t level) {
  open_span_ = calls_in_open_span_ == 0 ? Span{level, level} : merged(open_span_, {level, level});
  if (++calls_in_open_span_ < series_.calls_per_span) return;
  calls_in_open_span_ = 0;
  auto& spans = series_.spans;
  spans.push_back(open_span_);
  if (spans.size() < kMaxSpans) return;
  for (std::size_t i = 0; i < kMaxSpans / 2; ++i) spans[i] = merged(spans[2 * i], spans[2 * i + 1]);
  spans.resize(kMaxSpans / 2);
  series_.calls_per_span *= 2;
}

Growth growth_of(const Series& series, double tolerance_per_call) {
  const std::span<const Span> spans(series.spans);
  if (spans.size() < 4) return {Trend::unclear, 0, spans.empty() ? 0 : spans.back().high};
  const std::size_t half = spans.size() / 2;
  const auto earlier = spans.subspan(half / 2, half - half / 2);
  const auto later = spans.subspan(half);
  const Span before = extent(earlier);
  const Span after = extent(later);

  Growth growth{.held = spans.back().high};
  growth.per_call =
      static_cast<double>(after.high - before.high) / static_cast<double>(later.size() * series.calls_per_span);
  if (growth.per_call <= tolerance_per_call) return {Trend::level, 0, growth.held};

  // What grew with nearly every call and then not at all for an eighth of the run is a cache that filled late.
  const auto tail = spans.last(spans.size() / 8 + 1);
  const bool stopped = tail.size() > 4 && share_rising(earlier) > 0.75 && share_rising(tail) == 0;
  const std::int64_t warm_up_peak = extent(spans.subspan(half / 4, half / 2 - half / 4)).high;
  const bool rose_twice = before.high > warm_up_peak;
  const bool floor_rose = after.low > std::min(before.low, warm_up_peak);
  growth.trend = rose_twice && floor_rose && !stopped ? Trend::growing : Trend::unclear;
  return growth;
}

}  // namespace memprobe
