#include "in_process/program/counting/pauses.h"

#include <unistd.h>

#include "in_process/program/counting/growth/gains.h"
#include "in_process/program/counting/growth/progress.h"
#include "in_process/program/counting/growth/resident.h"
#include "in_process/program/counting/levels.h"
#include "in_process/program/counting/outbox.h"
#include "in_process/program/counting/pages.h"
#include "in_process/program/counting/peak/moments.h"
#include "in_process/program/counting/peak/peak.h"
#include "in_process/program/counting/peak/resident_moments.h"
#include "in_process/program/counting/peak/roles.h"
#include "in_process/program/counting/test_memory.h"
#include "in_process/program/python/interpreter.h"
#include "in_process/program/runtime/libraries.h"

namespace memprobe::guard {
namespace {

/// A level within this part of the job's peak is at the peak, and one that much higher is a new high.
constexpr std::int64_t kPartsOfSameLevel = 200;
constexpr std::int64_t kPartsOfFall = 50;

/// LibTorch may call malloc under the lock of a device's allocator, for which the GIL's holder may be waiting.
bool may_wait_at(const NewBlock& block) {
  return block.may_wait && (block.caller == nullptr || library_of(block.caller).owner != Owner::libtorch);
}

std::optional<PauseReason> reason_at_peak(Counts& counts, const NewBlock& block) {
  PeakPauses& last = counts.peak_pauses[block.space];
  const std::int64_t live_bytes = live_bytes_in(block.space);
  const auto new_bytes = static_cast<std::int64_t>(block.size);
  const std::int64_t margin = live_bytes / kPartsOfSameLevel;
  last.has_fallen = last.has_fallen || live_bytes - new_bytes < last.highest_bytes - last.highest_bytes / kPartsOfFall;
  if (live_bytes + margin < program->peak_live[block.space].load().bytes() || this_thread.activity == Activity::once ||
      !may_wait_at(block))
    return std::nullopt;
  if (live_bytes > last.highest_bytes + margin) {
    last = {live_bytes};
    return PauseReason::high;
  }
  // An operator's other threads allocate too, while its result has no holder yet.
  if (last.stack_of_new_block != 0 && last.maker_of_new_block == &this_thread &&
      last.stack_of_new_block != counts.all_sites[block.site].python_stack && new_bytes < margin)
    return PauseReason::next_line;
  if (!std::exchange(last.has_fallen, false)) return std::nullopt;
  if (last.returns_to_skip == 0) return PauseReason::high_again;
  --last.returns_to_skip;
  return std::nullopt;
}

void take_answer(Counts& counts, std::span<const char> bytes, PauseReason reason, const NewBlock& block) {
  if (bytes.size() < sizeof(PauseAnswer)) return;
  const auto answer = field<PauseAnswer>(address_of(bytes.data()), 0);
  for (std::size_t at = sizeof answer; at + sizeof(RoleRecord) <= bytes.size(); at += sizeof(RoleRecord)) {
    const auto record = field<RoleRecord>(address_of(&bytes[at]), 0);
    give_role(counts, {record.block, record.block + record.bytes}, std::min(record.role, Role::other));
  }
  if (block.site == kNoSite || reason > PauseReason::next_line) return;
  const CountedSite& site = counts.all_sites[block.site];
  if (site.role == Role::optimizer) give_role(counts, {block.address, block.address + block.size}, site.role);
  counts.peak_pauses[block.space].returns_to_skip = answer.returns_to_skip;
  counts.peak_pauses[block.space].stack_of_new_block = answer.wants_next_line ? site.python_stack : 0;
  counts.peak_pauses[block.space].maker_of_new_block = &this_thread;
}

/// The moment is noted after its pause, so that the holders of that pause count for it.
void follow_peak(const NewBlock& block) {
  // A large block has not been touched yet.
  if (block.space == kHostSpace) block.size < kLargeBlockBytes ? measure_moment(false) : recount_if_due();
  std::optional<PauseReason> reason;
  bool is_due = false;
  const auto note = [&](Counts& counts) { is_due = note_block_for_peak(counts, block.site); };
  with_counts([&](Counts& counts) {
    note_if_large(counts, block.site);
    watch_for_end_of_peak(counts);
    reason = python_thread() != nullptr || python_place().modules != 0 ? reason_at_peak(counts, block) : std::nullopt;
    if (!reason) note(counts);
  });
  if (reason) {
    pause_for(*reason, block);
    with_counts(note);
  }
  if (!is_due) return;
  with_counts([&](Counts& counts) { write_peak(counts, block.space); });
  send_outbox();
}

}  // namespace

void pause_for(PauseReason reason, const NewBlock& block) {
  Message message;
  with_counts([&](Counts& counts) {
    std::array<SiteLevel, kMostSiteLevels> large{};
    const std::size_t sites = finds_peak() ? list_large_sites(counts, block.space, large) : 0;
    message.add(CountsPart::pause, PauseRecord{reason, block.space, ++counts.pauses, static_cast<std::uint32_t>(sites),
                                               running_test_number(), live_bytes_in(block.space), block.address,
                                               static_cast<std::int64_t>(block.size)});
    message.send(large.data(), sites * sizeof(SiteLevel));
    counts.peak_pauses[block.space].stack_of_new_block = 0;
  });
  if (ask_supervisor(message))
    with_counts([&](Counts& counts) { take_answer(counts, message.bytes(), reason, block); });
  message.release();
}

[[gnu::noinline]] void send_and_pause(const NewBlock& block) {
  if (in_allocator || proving) return;
  const OwnWork own_work;
  ThreadCounts& own = this_thread;
  if (block.site != kNoSite) publish_live_bytes();
  if (block.site != kNoSite && finds_peak()) follow_peak(block);
  if (block.site != kNoSite && settings->options.leaks && own.activity == Activity::working) {
    with_counts([&](Counts& counts) { own.should_send |= write_gains_if_due(counts); });
  }
  const bool is_tensor = block.kind == BlockKind::tensor;
  if (counts_tests() && (block.site != kNoSite || is_tensor) && may_wait_at(block) && should_pause_for_test(is_tensor))
    pause_for(PauseReason::test_rise, block);
  if (own.refused_in && block.caller != nullptr && may_wait_at(block))
    pause_for(PauseReason::refusal, {.space = *std::exchange(own.refused_in, {})});
  if (std::exchange(own.should_look_at_pages, false)) look_at_pages();
  if (std::exchange(own.should_send, false)) send_outbox();
  // It is a thread of Python's that must stand still.
  if (levels.is_at_checkpoint && may_wait_at(block) && (python_thread() != nullptr || python_place().modules == 0) &&
      levels.is_at_checkpoint.exchange(false))
    pause_for(PauseReason::checkpoint, block);
}

void pause_at_exit() {
  if (in_allocator || getpid() != own_pid) return;
  const OwnWork own_work;
  before_fall(true);
  if (!has_sent_counts()) return;
  for (Space space = 0; space < kSpaces; ++space) {
    if (space == kHostSpace || (finds_peak() && live_bytes_in(space) != 0))
      pause_for(PauseReason::exit, {.space = space});
  }
}

/// The pause comes first, as it may name an optimizer's state. It also keeps the process there until the supervisor has
/// read its memory map.
void send_last_counts() {
  if (program->peak_live[kHostSpace].load().pid() == own_pid)
    program->peak_resident = ProcessBytes(own_pid, resident_status().highest_bytes);
  pause_at_exit();
  if (in_allocator) return;
  const OwnWork own_work;
  for (Space space = 0; space < kSpaces && finds_peak(); ++space) {
    if (space == kHostSpace || levels.spaces[space].peak_bytes != 0)
      with_counts([&](Counts& counts) { write_last_peak(counts, space); });
  }
  send_outbox();
}

}  // namespace memprobe::guard
