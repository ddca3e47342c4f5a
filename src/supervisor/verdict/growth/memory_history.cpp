#include "supervisor/verdict/growth/memory_history.h"

#include <algorithm>

namespace memprobe {
namespace {

template <typename T, typename Merge>
void merge_pairs(std::vector<T>& values, Merge merge) {
  for (std::size_t i = 0; i < values.size() / 2; ++i) values[i] = merge(values[2 * i], values[2 * i + 1]);
  values.resize(values.size() / 2);
}

}  // namespace

void MemoryHistory::add(const MemorySpan& span) {
  for (auto& [id, site] : sites) {
    site.least_bytes.resize(spans.size());
    site.least_bytes.push_back(site.latest_bytes);
  }
  spans.push_back(span);
  if (spans.size() < kMaxMemorySpans) return;
  for (auto& [id, site] : sites)
    merge_pairs(site.least_bytes, [](std::int64_t a, std::int64_t b) { return std::min(a, b); });
  merge_pairs(spans, [](const MemorySpan& earlier, MemorySpan both) {
    both.least_live_bytes = std::min(earlier.least_live_bytes, both.least_live_bytes);
    both.most_live_bytes = std::max(earlier.most_live_bytes, both.most_live_bytes);
    both.allocated_bytes += earlier.allocated_bytes;
    both.work_since = (earlier.work_since + both.work_since) / 2;
    both.least_device_bytes = std::min(earlier.least_device_bytes, both.least_device_bytes);
    both.allocated_device_bytes += earlier.allocated_device_bytes;
    return both;
  });
  span_progress *= 2;
}

MemoryHistory MemoryHistory::part(bool on_gpu) const {
  MemoryHistory own{spans, span_progress};
  for (const auto& [id, site] : sites) {
    if (site.kind != BlockKind::copied && (site.kind == BlockKind::device_tensor) == on_gpu)
      own.sites.emplace(id, site);
  }
  own.gains_seconds = gains_seconds;
  if (!on_gpu) own.gains = gains;
  if (!on_gpu) return own;
  for (MemorySpan& span : own.spans) {
    span.least_live_bytes = span.most_live_bytes = span.least_device_bytes;
    span.allocated_bytes = span.allocated_device_bytes;
    span.resident_bytes = span.unaccounted_bytes = 0;
  }
  return own;
}

}  // namespace memprobe
