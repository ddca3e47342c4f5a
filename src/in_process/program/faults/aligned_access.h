#pragma once

#include <ucontext.h>

#include <cstddef>
#include <cstdint>
#include <optional>

namespace memprobe::guard {

struct AlignedAccess {
  std::uintptr_t address = 0;
  std::size_t alignment_bytes = 0;
};

/// On x86-64, a misaligned vector access traps without telling its address. This reads the address from the
/// instruction. None for any other instruction or architecture.
std::optional<AlignedAccess> aligned_access_at(const ucontext_t& context);

}  // namespace memprobe::guard
