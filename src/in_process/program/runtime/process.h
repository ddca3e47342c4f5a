#pragma once

// The state of the library that `memprobe run` preloads into each process of a program. malloc and signal handlers
// have no argument that could carry it.

#include <algorithm>
#include <cerrno>
#include <ctime>
#include <initializer_list>
#include <string_view>

#include "in_process/guard/guarded_heap.h"
#include "memprobe/program.h"

namespace memprobe::guard {

/// Null until the library has started, and for good in a process that cannot reach the supervisor.
inline constinit ProgramState* program = nullptr;
/// Set wherever `program` is.
inline constinit const ProgramSettings* settings = nullptr;

inline bool counts_bytes() { return program != nullptr && settings->options.counts(); }
inline bool finds_peak() { return program != nullptr && settings->options.peak; }
inline bool counts_tests() { return program != nullptr && settings->options.counts_tests; }

inline constinit GuardedHeap program_heap;

/// Set in a process that runs Python or has loaded LibTorch. Others, such as a shell or a compiler, are left alone.
inline constinit std::atomic<bool> under_test = false;

/// It differs from getpid() in a child of vfork, which must leave all this state alone.
inline constinit pid_t own_pid = 0;

/// While set, this thread's allocations are the library's own, or it is inside the platform's allocator.
inline constinit thread_local bool in_allocator = false;
/// The address that this thread is giving back to the platform's allocator, or 0.
inline constinit thread_local std::uintptr_t being_freed = 0;

/// While set, all of this thread's blocks are the proof's. They get guard pages and this placement, or else a site.
inline constinit thread_local std::optional<Placement> proving;

/// Gives a variable a value until the end of the scope.
template <typename T>
class ScopedValue {
 public:
  ScopedValue(T& variable, T value) : variable_(variable), earlier_(variable) { variable = value; }
  ScopedValue(const ScopedValue&) = delete;
  ScopedValue& operator=(const ScopedValue&) = delete;
  ~ScopedValue() { variable_ = earlier_; }

 private:
  T& variable_;
  T earlier_;
};

/// Until the end of the scope, this thread's calls of malloc and mmap go straight to the platform.
struct RecursionGuard : ScopedValue<bool> {
  RecursionGuard() : ScopedValue(in_allocator, true) {}
};

struct SavedErrno : ScopedValue<int> {
  SavedErrno() : ScopedValue(errno, errno) {}
};

/// For all that a hook does beyond counting: the program sees none of it.
struct OwnWork {
  SavedErrno saved_errno;
  RecursionGuard guard;
  NoCancellation uninterrupted;
};

/// Hears of each process that is started without a fork, on the thread that starts it.
using SpawnListener = void (*)(pid_t child);
inline constinit SpawnListener on_spawn = nullptr;

/// Removes the text up to the first of these separators, and that too, and returns what came before it.
inline std::string_view take_until(std::string_view& text, std::string_view separators) {
  const std::string_view part(text.data(), std::min(text.find_first_of(separators), text.size()));
  text.remove_prefix(std::min(part.size() + 1, text.size()));
  return part;
}

inline bool has_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return text.find(part) != std::string_view::npos; });
}

/// Reads a field of something whose type this library does not have.
template <typename Value = std::uintptr_t>
Value field(std::uintptr_t object, std::ptrdiff_t offset) {
  Value value;
  __builtin_memcpy(&value, bytes_at(object) + offset, sizeof value);  // std::memcpy would be a call here
  return value;
}

/// For the readers in common/layouts.
struct OwnMemory {
  template <typename Value>
  [[nodiscard]] Value read(std::uintptr_t address) const {
    return field<Value>(address, 0);
  }
};
inline constexpr OwnMemory kOwnMemory;

/// Appends as much as fits.
template <std::size_t kBytes>
void append_text(FixedText<kBytes>& text, std::string_view more) {
  const std::size_t used = std::string_view(text.data()).size();
  *std::copy_n(more.data(), std::min(more.size(), kBytes - 1 - used), text.data() + used) = 0;
}

template <std::size_t kBytes>
void set_text(FixedText<kBytes>& text, const char* value) {
  text[0] = 0;
  if (value != nullptr) append_text(text, value);
}

inline constexpr std::int64_t kNanosecondsPerSecond = 1'000'000'000;

inline std::int64_t now_nanoseconds(clockid_t clock = CLOCK_MONOTONIC) {
  timespec now{};
  clock_gettime(clock, &now);
  return now.tv_sec * kNanosecondsPerSecond + now.tv_nsec;
}

constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0xbf58476d1ce4e5b9;
  return hash ^ (hash >> 29U);
}

inline std::uint64_t hash_text(std::uint64_t hash, std::string_view text) {
  for (const char c : text) hash = mix(hash, static_cast<unsigned char>(c));
  return hash;
}

}  // namespace memprobe::guard
