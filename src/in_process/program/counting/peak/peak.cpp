#include "in_process/program/counting/peak/peak.h"

#include "in_process/program/counting/outbox.h"
#include "in_process/program/counting/pages.h"
#include "in_process/program/counting/pauses.h"
#include "in_process/program/counting/peak/moments.h"
#include "in_process/program/counting/peak/resident_moments.h"
#include "in_process/program/counting/sites.h"
#include "in_process/program/python/stacks.h"

namespace memprobe::guard {
namespace {

/// After a kill, the sites lack at most this much of the peak.
std::int64_t most_unsent_bytes(std::int64_t peak_bytes) { return std::max<std::int64_t>(1 << 20, peak_bytes / 100); }

SiteAtPeak& figures_of(Counts& counts, std::uint32_t site, std::uint32_t part) {
  return part != 0 ? counts.all_parts[part] : counts.sites_at_peak[site];
}

SiteAtPeak& saved_figures(Counts& counts, const LiveBlock& block) {
  SiteAtPeak& own = figures_of(counts, block.site, block.part);
  const std::uint64_t number = levels.spaces[counts.all_sites[block.site].space].peak_number.load(kRelaxed);
  if (std::exchange(own.saved_for, number) != number) own.saved = own.now;
  return own;
}

void write_figures(Counts& counts, std::uint32_t site, std::uint32_t part, const RoleCounts& held, Message& into) {
  const SiteAtPeak& own = figures_of(counts, site, part);
  const LayerRecord& layer = counts.all_parts[part].layer;
  describe_site(counts, site);
  if (layer.has_maker) describe_site(counts, layer.maker_site);
  into.add(PeakSiteRecord{site, part, held.bytes, held.blocks, own.shape, own.graph_fate,
                          counts.all_sites[site].is_sampled, layer});
}

/// Writes the figures at the peak, unless the supervisor has them or needs none.
void write_if_changed(Counts& counts, std::uint32_t site, std::uint32_t part, Message& changes) {
  SiteAtPeak& own = figures_of(counts, site, part);
  const CountedSite& counted = counts.all_sites[site];
  const RoleCounts& held = own.saved_for == levels.spaces[counted.space].peak_number ? own.saved : own.now;
  const bool is_wanted_anyway = part == 0 && (counted.was_large || own.graph_fate == GraphFate::ran);
  if (own.sent_hash == 0 && held.bytes.total() == 0 && !is_wanted_anyway) return;
  std::uint64_t hash = mix(1, static_cast<std::uint64_t>(own.graph_fate));
  for (const std::int64_t bytes : held.bytes) hash = mix(hash, static_cast<std::uint64_t>(bytes));
  if (std::exchange(own.sent_hash, hash | 1U) != (hash | 1U)) write_figures(counts, site, part, held, changes);
}

std::uint32_t records_in(const Message& sites) {
  return static_cast<std::uint32_t>(sites.bytes().size() / sizeof(PeakSiteRecord));
}

void write_peak(Counts& counts, Space space, bool ended, std::uint32_t refused_at = kNoSite) {
  const SpaceLevels& level = levels.spaces[space];
  PeakOfSpace& peak = counts.own.peaks[space];
  const std::int64_t now = now_nanoseconds();
  // It may overtake the job's highest process, and be killed before it writes again.
  const bool is_highest =
      level.peak_bytes + most_unsent_bytes(level.peak_bytes) >= program->peak_live[space].load().bytes();
  Message changes;
  Message live;
  const auto write = [&](std::uint32_t site, std::uint32_t part) {
    if (counts.all_sites[site].space != space) return;
    if (is_highest) write_if_changed(counts, site, part, changes);
    if (const RoleCounts& now_held = figures_of(counts, site, part).now;
        refused_at != kNoSite && now_held.bytes.total() != 0)
      write_figures(counts, site, part, now_held, live);
  };
  if (is_highest || refused_at != kNoSite) {
    for (std::uint32_t site = 0; site < counts.sites().size(); ++site) write(site, 0);
    for (std::uint32_t part = 1; part <= counts.parts().size(); ++part) write(counts.all_parts[part].site, part);
  }
  const std::span<const TimePoint> points = time_points(counts, space);
  PeakRecord record{.space = space,
                    .ended = ended,
                    .saw_gradients = levels.gradients != 0,
                    .saw_activations = levels.saw_activation.load(),
                    .refusal_stands = level.refused_bytes != 0,
                    .points = static_cast<std::uint32_t>(points.size()),
                    .sites = records_in(changes),
                    .moments = is_highest ? changed_moments(counts, space) : 0,
                    .pauses = peak.pauses,
                    .live_bytes = level.peak_bytes,
                    .seconds = static_cast<double>(level.peak_moment.nanoseconds) / 1e9,
                    .highest_resident_bytes = resident_status().highest_bytes,
                    .static_bytes = is_highest && space == kHostSpace ? static_bytes(counts, ended) : 0,
                    .reserved_bytes = level.reserved_bytes};
  if (refused_at != kNoSite) {
    describe_site(counts, refused_at);
    record.refusal = {level.refused_bytes, live_bytes_in(space), static_cast<double>(now) / 1e9,
                      refused_at,          records_in(live),     counts.pauses + 1};
  }
  Message& outbox = counts.own.outbox;
  outbox.add(CountsPart::peak, record);
  outbox.send(points.data(), points.size_bytes());
  write_resident_moments(counts);
  send_python_stack(level.peak_moment.python_stack.load(), outbox);
  outbox.send(changes.bytes().data(), changes.bytes().size());
  if (is_highest) write_changed_moments(counts, space);
  outbox.send(live.bytes().data(), live.bytes().size());
  program->skipped_counts += changes.is_cut() || live.is_cut() ? 1 : 0;
  changes.release();
  live.release();
  const std::int64_t first = peak.last_sent.first_nanoseconds;
  peak.last_sent = {record.live_bytes, 0, now, first != 0 ? first : now};
}

}  // namespace

std::uint32_t number_of_part(Counts& counts, std::uint32_t site, const Layer& layer) {
  const Phase phase = counts.all_sites[site].phase;
  const bool follows_module = layer.finished != 0 && phase != Phase::optimizer && phase != Phase::loading;
  if (layer.module == 0 && layer.node_type == nullptr && !follows_module) return 0;
  const std::uint64_t hash = mix(mix(mix(mix(mix(1, site), layer.module), layer.module_type), layer.finished),
                                 mix(address_of(layer.node_type), layer.maker_stack)) |
                             1U;
  if (const std::uint32_t* known = counts.parts_by_hash.find(hash)) return *known;
  const auto number = static_cast<std::uint32_t>(counts.parts().size() + 1);
  if (number == counts.all_parts.size() || !counts.parts_by_hash.insert(hash, number)) return 0;
  const std::uint32_t maker = layer.maker_stack != 0 ? site_of_line(counts, layer.maker_stack) : kNoSite;
  counts.all_parts[number].site = site;
  LayerRecord& record = counts.all_parts[number].layer = {
      .module = layer.module, .finished = layer.finished, .has_maker = maker != kNoSite, .maker_site = maker};
  copy_name_of_type(layer.module_type, record.module_class);
  if (layer.node_type != nullptr)
    std::copy_n(layer.node_type, strnlen(layer.node_type, record.node_type.size()), record.node_type.begin());
  return number;
}

void count_in_role(Counts& counts, const LiveBlock& block, Role role, std::int64_t bytes, std::int64_t blocks) {
  if (!finds_peak()) return;
  RoleCounts& now = saved_figures(counts, block).now;
  now.bytes.of(role) += bytes;
  now.blocks.of(role) += blocks;
  counts.role_bytes[counts.all_sites[block.site].space].of(role) += bytes;
}

void change_role_at_peak(Counts& counts, const LiveBlock& block, Role role, std::int64_t bytes, std::int64_t blocks) {
  RoleCounts& saved = saved_figures(counts, block).saved;
  if (saved.bytes.of(block.role) < bytes) return;  // it had yet another role then
  for (const auto& [one, sign] : {std::pair(block.role, -1), {role, 1}}) {
    saved.bytes.of(one) += sign * bytes;
    saved.blocks.of(one) += sign * blocks;
  }
  counts.own.peaks[block.space].last_sent.moved_bytes += bytes;
}

void note_shape(Counts& counts, const LiveBlock& tensor) {
  const TensorShape shape = std::exchange(this_thread.next_shape, {}).value_or(TensorShape());
  for (const std::uint32_t part : {0U, tensor.part}) {
    SiteAtPeak& own = figures_of(counts, tensor.site, part);
    if (std::cmp_less(tensor.size, own.shape_bytes)) continue;
    own.shape = shape;
    own.shape_bytes = static_cast<std::int64_t>(tensor.size);
  }
}

void note_graph_fate(Counts& counts, std::uint32_t site, GraphFate fate) {
  if (finds_peak()) counts.sites_at_peak[site].graph_fate = std::max(counts.sites_at_peak[site].graph_fate, fate);
}

/// The curve is worth sending too, ever more rarely.
bool note_block_for_peak(Counts& counts, std::uint32_t site) {
  constexpr std::int64_t kPartsOfTimeSoFar = 32;
  const Space space = counts.all_sites[site].space;
  const std::int64_t now = levels.latest_moment.nanoseconds;
  const std::int64_t peak_bytes = levels.spaces[space].peak_bytes;
  PeakOfSpace& peak = counts.own.peaks[space];
  const Phase phase = counts.all_sites[site].phase;
  // A framework's hooks and a compiler's tracing have these phases too, but make no tensors.
  if (const BlockKind kind = counts.all_sites[site].kind;
      kind == BlockKind::tensor || kind == BlockKind::device_tensor) {
    if (phase == Phase::forward && (std::exchange(counts.is_after_backward, false) || counts.step == 0)) ++counts.step;
    counts.is_after_backward = counts.is_after_backward || phase == Phase::backward;
  }
  add_time_point(counts, space, now, phase);
  note_moment(counts, space, counts.all_sites[site].block_bytes);
  if (live_bytes_in(space) >= peak_bytes - peak_bytes / 100) peak.pauses = counts.pauses;
  const LastSentPeak& sent = peak.last_sent;
  return peak_bytes - sent.peak_bytes + sent.moved_bytes >= most_unsent_bytes(sent.peak_bytes) ||
         now - sent.nanoseconds >= std::max(kNanosecondsPerSecond, (now - sent.first_nanoseconds) / kPartsOfTimeSoFar);
}

void write_peak(Counts& counts, Space space) { write_peak(counts, space, false); }

void write_last_peak(Counts& counts, Space space) {
  add_time_point(counts, space, now_nanoseconds(), Phase::other);
  write_peak(counts, space, true);
}

void forget_peak_after_fork(Counts& counts) {
  for (PeakOfSpace& peak : counts.own.peaks) release_history(peak);
  for (SpaceLevels& space : levels.spaces) space.peak_bytes = 0, space.refused_bytes = 0;
  if (!finds_peak()) return;
  levels.latest_moment.nanoseconds = now_nanoseconds();
  for (SiteAtPeak& site : std::span(counts.sites_at_peak).first(counts.sites().size())) {
    if (site.sent_hash != 0) site.sent_hash = 0;  // a write would copy its page
  }
  for (PartAtPeak& part : counts.parts()) {
    if (part.sent_hash != 0) part.sent_hash = 0;
  }
}

/// The failures that follow the first, as the error is being reported, say less.
void note_refusal(std::size_t bytes, Space space) {
  if (!finds_peak() || in_allocator || !under_test) return;
  const OwnWork own_work;
  std::atomic<std::size_t>& refused_bytes = levels.spaces[space].refused_bytes;
  const std::size_t earlier = refused_bytes;
  if (bytes < earlier) return;
  refused_bytes = bytes;
  const SiteKey key =
      current_site_key(space == kHostSpace ? BlockKind::block : BlockKind::device_tensor, SiteStacks::both, space);
  with_counts([&](Counts& counts) { write_peak(counts, space, false, number_of_site(counts, key)); });
  send_outbox();
  if (earlier == 0) space == kHostSpace ? pause_for(PauseReason::refusal) : void(this_thread.refused_in = space);
}

void forget_refusal(Space space) {
  if (levels.spaces[space].refused_bytes.load(kRelaxed) == 0 || in_allocator) return;
  const OwnWork own_work;
  levels.spaces[space].refused_bytes = 0;
  with_counts([&](Counts& counts) { write_peak(counts, space, false); });
  send_outbox();
}

}  // namespace memprobe::guard
