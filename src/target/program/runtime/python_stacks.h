#pragma once

// Remembers the Python stacks at which blocks are allocated and freed. Reading one takes longer than a small operator
// does, so it is done only as often as fits into a small share of the program's time.

#include <pthread.h>

#include <cstdint>

namespace memprobe::guard {

/// Each has a share of its own.
enum class StackPurpose : std::uint8_t { block, tensor, mapping };

/// A key to this thread's Python stack, or 0.
std::uint32_t remember_python_stack(StackPurpose purpose);
/// The same, whatever the time that it takes.
std::uint32_t python_stack_now();
/// Empty for the key 0. Signal-safe.
const char* remembered_python_stack(std::uint32_t key);

pthread_mutex_t& python_stacks_mutex();

}  // namespace memprobe::guard
