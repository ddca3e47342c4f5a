#include "in_process/program/counting/growth/spans.h"

#include "in_process/program/counting/growth/copied_pages.h"
#include "in_process/program/counting/growth/resident.h"
#include "in_process/program/counting/growth/steps.h"
#include "in_process/program/counting/mapping_table.h"
#include "in_process/program/counting/pages.h"
#include "in_process/program/counting/sites.h"

namespace memprobe::guard {
namespace {

constexpr std::uint64_t kTicksPerSpan = 8;
/// A program may build a few data sets. One that goes back and forth for longer is at its work.
constexpr unsigned kMaxRestarts = 4;
/// However long a run is, about this many looks at its pages fall into its later two thirds.
constexpr std::uint64_t kLooksAtPagesPerRun = 48;

MemorySpan span_so_far(History& history) {
  if (const std::int64_t bytes = own_resident_bytes(); bytes >= 0) history.resident_bytes = bytes;
  return {.seconds = static_cast<double>(now_nanoseconds()) / 1e9,
          .least_live_bytes = levels.least_live_bytes,
          .most_live_bytes = levels.most_live_bytes,
          .resident_bytes = history.resident_bytes,
          .allocated_bytes = history.allocated_bytes,
          .work_since = history.work_since_sum / static_cast<double>(history.ticks),
          .least_device_bytes = levels.least_device_bytes,
          .allocated_device_bytes = history.allocated_device_bytes,
          .untouched_bytes = levels.untouched_bytes,
          .unaccounted_bytes = unaccounted_bytes(),
          .tensors_so_far = tensors_so_far(),
          .tensors_per_step = tensors_per_step(history),
          .gradients_so_far = levels.gradients};
}

void write_span(Counts& counts) {
  const std::span<CountedSite> sites = counts.sites();
  const auto has_changed = [&](std::uint32_t site) { return sites[site].least_bytes != sites[site].sent_bytes; };
  SpanRecord record{counts.history.spans == 0, 0, counts.progress_ever(), span_so_far(counts.history)};
  for (std::uint32_t site = 0; site < sites.size(); ++site) {
    if (has_changed(site)) describe_site(counts, site), ++record.changes;
  }
  counts.own.outbox.add(CountsPart::span, record);
  for (std::uint32_t site = 0; site < sites.size(); ++site) {
    if (has_changed(site)) counts.own.outbox.add(SiteChange{site, sites[site].least_bytes - sites[site].sent_bytes});
    sites[site].sent_bytes = std::exchange(sites[site].least_bytes, sites[site].bytes);
  }
}

void restart_extremes() {
  levels.least_live_bytes = levels.most_live_bytes = live_bytes_in(kHostSpace) + levels.untouched_bytes;
  levels.least_device_bytes = levels.device_bytes.load();
}

void end_span(Counts& counts) {
  History& history = counts.history;
  if (settings->options.leaks) {
    count_copied_pages(counts);
    write_span(counts);
    this_thread.should_send = true;
    if ((history.spans + 1) % kSpansPerCheckpoint == 0 && 2 * history.progress >= kLeastProgress)
      levels.is_at_checkpoint = true;
  }
  history.ticks = 0;
  history.work_since_sum = 0;
  history.allocated_bytes = history.allocated_device_bytes = 0;
  restart_extremes();
  if (++history.spans == kMaxMemorySpans) {
    history.spans /= 2;
    ++history.merges;
  }
  if (!settings->options.leaks || history.progress < history.next_look_at_pages) return;
  history.next_look_at_pages = history.progress + history.progress / kLooksAtPagesPerRun;
  this_thread.should_look_at_pages = true;
}

}  // namespace

std::uint64_t progress_per_tick(const Counts& counts) {
  return (kFirstSpanProgress << counts.history.merges) / kTicksPerSpan;
}

void add_progress(Counts& counts, std::uint64_t work, bool in_constructor) {
  History& history = counts.history;
  // Not at the very first tick, which a helper thread may have made during an import.
  if (history.spans == 0 && history.ticks == kTicksPerSpan - 1) {
    recount_mappings(counts, MappingSize::pool);
    restart_extremes();
  }
  const std::uint64_t* first_seen = counts.work_first_seen.find(work | 1U);
  history.work_since_sum += static_cast<double>(first_seen != nullptr ? *first_seen : history.progress);
  if (first_seen == nullptr) counts.work_first_seen.insert(work | 1U, history.progress);
  history.progress += progress_per_tick(counts);
  history.constructor_progress += in_constructor ? progress_per_tick(counts) : 0;
  if (++history.ticks == kTicksPerSpan) end_span(counts);
}

void forget_finished_constructor(Counts& counts) {
  const History earlier = counts.history;
  if (2 * earlier.constructor_progress <= earlier.progress || earlier.restarts == kMaxRestarts) return;
  restart_history(counts);
  counts.history.restarts = earlier.restarts + 1;
}

void restart_history(Counts& counts) {
  counts.earlier_progress += std::exchange(counts.history, {}).progress;
  levels.is_at_checkpoint = false;
  clear_bytes_of(counts, BlockKind::copied);
  forget_steps();
  counts.work_first_seen.for_each([](std::uintptr_t, std::uint64_t& progress) { progress = 0; });
  for (CountedSite& site : counts.sites()) site.first_bytes = site.sent_bytes = site.least_bytes = site.bytes;
  counts.history.first_live_bytes = live_bytes_in(kHostSpace);
}

}  // namespace memprobe::guard
