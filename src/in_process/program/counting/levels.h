#pragma once

// The live bytes of this process. The highest of any process lie in the memory that the job shares, so that they
// outlast a kill. None of this needs a lock.

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

/// For the highest of any process of the job.
inline void raise_record(std::atomic<ProcessBytes>& record, std::int64_t bytes) {
  ProcessBytes highest = record.load(kRelaxed);
  while (highest.bytes() < bytes && !record.compare_exchange_weak(highest, {own_pid, bytes})) {
  }
}

inline void note_live_bytes(Space space, std::int64_t bytes) {
  SpaceLevels& own = levels.spaces[space];
  if (bytes <= own.peak_bytes.load(kRelaxed) || !under_test) return;
  own.peak_bytes.store(bytes, kRelaxed);
  own.peak_number.fetch_add(1, kRelaxed);
  own.peak_moment.python_stack.store(levels.latest_moment.python_stack.load(kRelaxed), kRelaxed);
  own.peak_moment.nanoseconds.store(levels.latest_moment.nanoseconds.load(kRelaxed), kRelaxed);
  raise_record(program->peak_live[space], bytes);
}

/// `untouched` bytes count as growth, and not for the peak.
inline void change_live_bytes(std::int64_t bytes, std::int64_t untouched = 0) {
  const std::int64_t touched = levels.spaces[kHostSpace].live_bytes.fetch_add(bytes, kRelaxed) + bytes;
  note_live_bytes(kHostSpace, touched);
  if (untouched != 0) levels.untouched_bytes += untouched;
  const std::int64_t now = touched + levels.untouched_bytes.load(kRelaxed);
  if (now < levels.least_live_bytes.load(kRelaxed)) levels.least_live_bytes.store(now, kRelaxed);
  if (now > levels.most_live_bytes.load(kRelaxed)) levels.most_live_bytes.store(now, kRelaxed);
}

inline void change_device_bytes(Space space, std::int64_t bytes) {
  note_live_bytes(space, levels.spaces[space].live_bytes += bytes);
  if (const std::int64_t now = levels.device_bytes += bytes; now < levels.least_device_bytes)
    levels.least_device_bytes = now;
}

/// For before the live bytes rise by a block that has a site. A helper thread works for the last line.
inline void note_allocating_stack(std::uint32_t python_stack) {
  if (python_stack != 0) levels.latest_moment.python_stack.store(python_stack, kRelaxed);
  levels.latest_moment.nanoseconds.store(now_nanoseconds(), kRelaxed);
}

/// Called at intervals, so that a report of the running job has the figure.
inline void publish_live_bytes() {
  if (under_test)
    program->live_now[static_cast<unsigned>(own_pid) % program->live_now.size()].store(
        {own_pid, std::max<std::int64_t>(live_bytes_in(kHostSpace), 0)}, kRelaxed);
}

}  // namespace memprobe::guard
