#include "supervisor/verdict/memory_history.h"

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
  merge_pairs(spans, [](const MemorySpan& a, const MemorySpan& b) {
    return MemorySpan{b.seconds,
                      std::min(a.least_live_bytes, b.least_live_bytes),
                      std::max(a.most_live_bytes, b.most_live_bytes),
                      b.resident_bytes,
                      a.allocated_bytes + b.allocated_bytes,
                      (a.work_since + b.work_since) / 2,
                      std::min(a.least_device_bytes, b.least_device_bytes),
                      a.allocated_device_bytes + b.allocated_device_bytes};
  });
  span_progress *= 2;
}

MemoryHistory MemoryHistory::part(bool on_gpu) const {
  MemoryHistory own{spans, span_progress};
  for (const auto& [id, site] : sites) {
    if (site.kind != BlockKind::copied && (site.kind == BlockKind::device_tensor) == on_gpu)
      own.sites.emplace(id, site);
  }
  if (!on_gpu) return own;
  for (MemorySpan& span : own.spans)
    span = {span.seconds,   span.least_device_bytes, span.least_device_bytes, 0, span.allocated_device_bytes,
            span.work_since};
  return own;
}

}  // namespace memprobe
