#pragma once

#include <array>
#include <cassert>
#include <csignal>
#include <initializer_list>

#include "in_process/program/runtime/next.h"

namespace memprobe::guard {

inline constexpr std::array kFatalSignals{SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP};

inline sigset_t signal_set(std::initializer_list<int> numbers) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : numbers) sigaddset(&set, number);
  return set;
}

/// Returns this thread's earlier mask. The call can fail only for a wrong `how`.
inline sigset_t change_signal_mask(int how, const sigset_t& signals) {
  sigset_t earlier = signal_set({});
  [[maybe_unused]] const int error = next().pthread_sigmask(how, &signals, &earlier);
  assert(error == 0);
  return earlier;
}

/// Until the end of the scope this thread may fault, whatever it had blocked, and none of the program's other handlers
/// can interrupt it.
class OnlyFaultSignals {
 public:
  OnlyFaultSignals() {
    sigset_t others;
    sigfillset(&others);
    sigdelset(&others, SIGSEGV);
    sigdelset(&others, SIGBUS);
    earlier_ = change_signal_mask(SIG_SETMASK, others);
  }
  OnlyFaultSignals(const OnlyFaultSignals&) = delete;
  OnlyFaultSignals& operator=(const OnlyFaultSignals&) = delete;
  ~OnlyFaultSignals() { change_signal_mask(SIG_SETMASK, earlier_); }

 private:
  sigset_t earlier_{};
};

}  // namespace memprobe::guard
