#pragma once

// What guard pages cost, and which blocks get them under `--overhead`.

#include <cstdint>

#include "in_process/program/runtime/libraries.h"

namespace memprobe::guard {

/// Counts its lifetime as time that guard pages took. `library` is null for a tensor.
class GuardTimer {
 public:
  explicit GuardTimer(LibraryInfo* library);
  GuardTimer(const GuardTimer&) = delete;
  GuardTimer& operator=(const GuardTimer&) = delete;
  ~GuardTimer();

 private:
  LibraryInfo* library_;
  std::int64_t began_;
};

/// Whether the time allows guard pages for this block. `kind` stands for its site and its size. The first of a kind
/// always gets them, and a later one with a chance that falls with their number.
bool can_afford_guard_pages(std::uint64_t kind);

void forget_guard_time_after_fork();

}  // namespace memprobe::guard
