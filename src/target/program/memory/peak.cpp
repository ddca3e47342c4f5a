#include "target/program/memory/peak.h"

#include "target/program/memory/mapped_bytes.h"
#include "target/program/memory/resident.h"
#include "target/program/runtime/process.h"

namespace memprobe::guard {
namespace {

constinit std::atomic<std::int64_t> own_peak_bytes = 0;

}  // namespace

void note_live_bytes(std::int64_t bytes) {
  if (bytes <= own_peak_bytes.load(std::memory_order_relaxed) || !under_test) return;
  own_peak_bytes.store(bytes, std::memory_order_relaxed);
  const ProcessBytes mine(own_pid, bytes);
  ProcessBytes highest = program->peak_live.load(std::memory_order_relaxed);
  while (highest.bytes() < bytes && !program->peak_live.compare_exchange_weak(highest, mine)) {
  }
}

void note_peak_at_exit() {
  recount_for_peak();
  if (program->peak_live.load().pid() == own_pid)
    program->peak_resident = ProcessBytes(own_pid, highest_resident_bytes());
}

void forget_peak_after_fork() { own_peak_bytes = 0; }

}  // namespace memprobe::guard
