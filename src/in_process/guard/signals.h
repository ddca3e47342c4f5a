#pragma once

// What every fault handler needs: reading a signal, and trying code that may fault.

#include <ucontext.h>

#include <atomic>
#include <csetjmp>
#include <csignal>

#include "memprobe/fault.h"

namespace memprobe {

/// What the handler asks of the guard heap. All are signal-safe.
struct HeapQueries {
  /// The block for whose sake the heap keeps `address` closed.
  bool (*find_block)(std::uintptr_t address, BlockRecord&);
  /// Opens a closed page, so that the access can be retried.
  bool (*open_page)(std::uintptr_t address, bool writable);
  /// The address that this thread is giving back to the platform's allocator right now, or 0.
  std::uintptr_t (*address_being_freed)();
  std::uint64_t (*refused_bytes)();
};

/// The record has no stack yet. `heap` may be null.
FaultRecord record_of_signal(int number, const siginfo_t& details, const ucontext_t& context, const HeapQueries* heap);

/// While set, a fault on this thread jumps there and is not reported.
inline constinit thread_local sigjmp_buf* fault_escape = nullptr;

/// A handler calls this first, and must have blocked no signal. A signal that was sent from elsewhere is no fault of
/// the attempt.
void escape_if_trying(const siginfo_t& details);

/// Runs `work`, and says whether it faulted. It makes no system call.
template <typename Work>
bool faults(Work work) {
  sigjmp_buf here;
  sigjmp_buf* const outer = fault_escape;
  if (sigsetjmp(here, 0) != 0) {
    fault_escape = outer;
    return true;
  }
  fault_escape = &here;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  work();
  std::atomic_signal_fence(std::memory_order_seq_cst);
  fault_escape = outer;
  return false;
}

/// Whether reading the address raises a fault that the handler sees. Nothing is reported.
bool read_faults(const void* address);

}  // namespace memprobe
