#pragma once

// Where a walk starts: the variables of each thread's frames, and of modules.

#include <cstdint>

namespace memprobe::guard {

struct ProgramVariable {
  std::uintptr_t name;
  std::uintptr_t globals;
  std::uintptr_t code;  ///< that is running with it as its own; else 0
  std::uintptr_t file;
  std::uintptr_t function;
  std::int32_t offset;  ///< of the instruction that is running
  bool is_local;
};

/// Follows all that they lead to, the user's first, except for the modules and classes of libraries.
void walk_from_variables();

const ProgramVariable& variable_numbered(std::uintptr_t number);
void forget_variables();

}  // namespace memprobe::guard
