#include "in_process/guard/signals.h"

#include <unistd.h>

#include <utility>

namespace memprobe {
namespace {

std::uintptr_t instruction_of([[maybe_unused]] const ucontext_t& context) {
#if defined(__x86_64__)
  return static_cast<std::uintptr_t>(context.uc_mcontext.gregs[REG_RIP]);
#elif defined(__aarch64__)
  return context.uc_mcontext.pc;
#else
  return 0;
#endif
}

Access access_of([[maybe_unused]] const ucontext_t& context) {
#if defined(__x86_64__)
  constexpr greg_t kPageFault = 14;
  if (context.uc_mcontext.gregs[REG_TRAPNO] != kPageFault) return Access::unknown;
  return (context.uc_mcontext.gregs[REG_ERR] & 2) != 0 ? Access::write : Access::read;
#elif defined(__aarch64__)
  // The kernel appends records to the context; the exception syndrome is one of them.
  const auto* record = reinterpret_cast<const _aarch64_ctx*>(context.uc_mcontext.__reserved);
  for (; record->magic != 0;
       record = reinterpret_cast<const _aarch64_ctx*>(reinterpret_cast<const char*>(record) + record->size)) {
    if (record->magic != ESR_MAGIC) continue;
    return (reinterpret_cast<const esr_context*>(record)->esr & (1U << 6U)) != 0 ? Access::write : Access::read;
  }
  return Access::unknown;
#else
  return Access::unknown;
#endif
}

/// Where the kernel does not tell, as under gVisor, a page is first opened for reading. If the same access then faults
/// again, it is a write.
Access access_by_retry(std::uintptr_t address, const ucontext_t& context) {
  static constinit thread_local std::pair<std::uintptr_t, std::uintptr_t> last{};
  const std::pair access(address, instruction_of(context));
  const bool repeats = std::exchange(last, access) == access;
  return repeats && !read_faults(reinterpret_cast<const void*>(address)) ? Access::write : Access::unknown;
}

/// A fault this near the stack pointer is on the page that ends the stack.
bool is_near_stack_pointer([[maybe_unused]] std::uintptr_t address, [[maybe_unused]] const ucontext_t& context) {
  [[maybe_unused]] constexpr std::uintptr_t kReachBytes = 65'536;
#if defined(__x86_64__)
  return address - static_cast<std::uintptr_t>(context.uc_mcontext.gregs[REG_RSP]) + kReachBytes < 2 * kReachBytes;
#elif defined(__aarch64__)
  return address - context.uc_mcontext.sp + kReachBytes < 2 * kReachBytes;
#else
  return false;
#endif
}

}  // namespace

FaultRecord record_of_signal(int number, const siginfo_t& details, const ucontext_t& context, const HeapQueries* heap) {
  FaultRecord record{
      .kind = number == kStuckSignal ? FaultKind::stuck : FaultKind::signal, .signal = number, .last = true};
  if ((number == SIGSEGV || number == SIGBUS) && details.si_code > 0 && details.si_code != SI_KERNEL) {
    record.has_address = true;
    record.address = reinterpret_cast<std::uintptr_t>(details.si_addr);
    record.access = access_of(context);
    record.stack_overflow = is_near_stack_pointer(record.address, context);
  }
  record.from_outside = details.si_code <= 0 && details.si_pid != getpid();
  if (heap == nullptr || record.kind != FaultKind::signal) return record;
  if (const std::uintptr_t freed = heap->address_being_freed()) {
    record.kind = FaultKind::invalid_free;
    record.address = freed;
  } else if (record.has_address && heap->find_block(record.address, record.block)) {
    record.kind = FaultKind::guard_page;
    if (record.access == Access::unknown) record.access = access_by_retry(record.address, context);
  }
  return record;
}

void escape_if_trying(const siginfo_t& details) {
  const bool aborted = details.si_signo == SIGABRT && details.si_code == SI_TKILL && details.si_pid == getpid();
  if (fault_escape != nullptr && (details.si_code > 0 || aborted) && details.si_signo != kStuckSignal)
    siglongjmp(*fault_escape, 1);
}

bool read_faults(const void* address) {
  return faults([address] { static_cast<void>(*static_cast<const volatile char*>(address)); });
}

}  // namespace memprobe
