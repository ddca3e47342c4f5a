#pragma once

#include <cstdint>

namespace memprobe::guard {

/// Where a stack shows several, the last counts.
enum class Activity : std::uint8_t {
  working,
  in_constructor,  ///< work that repeats below an `__init__`, as under `unittest.main()`
  loading,         ///< building a model or a data set, or reading weights: no progress, though it may leak
  compiling,       ///< the same, with thousands of different stacks
  once,            ///< importing an installed package, or exiting
};

/// What a thread with that stack is doing. It counts how often it has seen a stack, so the caller holds
/// `history_mutex`.
Activity activity_in(std::uint32_t python_stack);

bool is_backward_pass(std::uint32_t python_stack);

}  // namespace memprobe::guard
