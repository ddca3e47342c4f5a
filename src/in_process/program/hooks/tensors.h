#pragma once

// LibTorch gets its CPU storage from `c10::alloc_cpu`, which it calls through its symbol table. Defining that function
// here guards every tensor, with no header and no compiler.

#include <atomic>

#include "in_process/program/runtime/libraries.h"

namespace memprobe::guard {

/// Set once the program has made a tensor, by when LibTorch has set itself up.
inline constinit std::atomic<bool> has_made_a_tensor = false;

/// If LibTorch is loaded, and this process has not done so yet, plants faults to prove the guard and tells the
/// supervisor how that went. libc10.so must have run its constructors.
void prove_guard_once();

/// Does so before the constructors of any library that comes after libc10.so.
void prove_guard_as_library_starts(const LibraryInfo& library);

void forget_proof_after_fork();
/// Proves the guard again in a child that was forked from a watched process.
void prove_guard_after_fork();

}  // namespace memprobe::guard
