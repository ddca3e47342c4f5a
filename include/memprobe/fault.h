#pragma once

// Fixed-size records: they are filled in inside allocators and signal handlers, where nothing may allocate.

#include <array>
#include <csignal>
#include <cstdint>
#include <span>

namespace memprobe {

/// Asks a child that has passed its timeout where it is.
inline constexpr int kStuckSignal = SIGXCPU;

template <std::size_t kFrames>
struct RawStackOf {
  std::array<std::uint64_t, kFrames> frames{};  ///< addresses inside the instructions, innermost first
  std::uint32_t depth = 0;

  /// The process under test wrote `depth`, so it may be anything.
  [[nodiscard]] std::span<const std::uint64_t> taken() const {
    return {frames.data(), depth < kFrames ? depth : kFrames};
  }
};

using RawStack = RawStackOf<40>;

struct BlockRecord {
  std::uint64_t serial = 0;  ///< unique in its process; 0 stands for no block
  std::uint64_t address = 0;
  std::uint64_t size_bytes = 0;
  std::uint32_t squeezed_bytes = 0;  ///< the slack that its alignment would have left after it
  bool tensor = false;
  bool freed = false;
  bool unmapped = false;        ///< it is no block, but a range that a program unmapped at `freed_at`
  std::array<char, 62> name{};  ///< set for the operator's arguments
  RawStack allocated_at;
  RawStack freed_at;
  // In a whole program: the numbers of Python stacks that only the process itself can look up, or 0.
  std::uint32_t python_allocated_at = 0;
  std::uint32_t python_freed_at = 0;
};

enum class FaultKind : std::uint32_t {
  guard_page,       ///< an access to a page that the guard heap keeps closed
  access,           ///< one that valgrind or ASan objects to
  canary,           ///< the slack beside a block was overwritten
  invalid_free,     ///< the address is not the start of a live block
  mismatched_free,  ///< malloc, `new` and `new[]` each have their own way back
  missized_free,    ///< `delete` was told another size or alignment than the block has
  unset_use,        ///< valgrind saw a branch, an address or a system call depend on unset memory
  overlap,          ///< of the ranges given to memcpy or its like
  placement,        ///< an aligned access trapped only because the guard heap had misaligned the tensor
  signal,           ///< any other fatal signal
  exit,             ///< the code under test called exit()
  stuck,            ///< the answer to the supervisor asking where a hung child is
};

enum class Access : std::uint32_t { unknown, read, write };

struct FaultRecord {
  FaultKind kind = FaultKind::signal;
  Access access = Access::unknown;
  std::int32_t signal = 0;
  bool has_address = false;
  bool from_outside = false;    ///< another process sent the signal
  bool stack_overflow = false;  ///< the address lies next to the stack pointer
  bool last = false;            ///< the child does not go on after this record
  std::uint64_t address = 0;
  std::uint64_t refused_bytes = 0;  ///< an allocation of this size had been refused before the fault
  RawStack stack;
  BlockRecord block;
};

}  // namespace memprobe
