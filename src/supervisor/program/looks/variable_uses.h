#pragma once

#include <sys/types.h>

#include "supervisor/heap/walk.h"
#include "supervisor/process/installation.h"
#include "supervisor/verdict/holders/holders.h"

namespace memprobe {

/// Numbers the variables that looks have found to hold much, and tells how their code uses them. Syntax and bytecode
/// change with each version of Python, so liveness.py works that out, in another process of the job's own interpreter.
class VariableUses {
 public:
  /// The process must still be there. The number is never 0.
  std::uint32_t number_of(const heap::OwnVariable& variable, pid_t pid);

  /// Works it out for those that it has not been asked about.
  void judge(const std::set<std::uint32_t>& numbers);
  /// Null unless it has been judged, and is idle.
  [[nodiscard]] const IdleVariable* idle(std::uint32_t number) const;
  /// Whether a loop reads what its last turn left there. It judges the variable.
  std::optional<bool> is_carried(std::uint32_t number);

 private:
  struct Interpreter {
    std::string program;  ///< empty if Python is embedded in another
    uid_t user = 0;
    gid_t group = 0;

    bool operator<(const Interpreter& other) const {
      return std::tie(program, user, group) < std::tie(other.program, other.user, other.group);
    }
  };

  struct Entry {
    heap::OwnVariable variable;
    Interpreter interpreter;
    fs::path path;
    bool is_judged = false;
    std::optional<bool> is_carried;
    std::optional<IdleVariable> idle;
  };

  static Interpreter interpreter_of(pid_t pid);
  static void ask(const Interpreter& interpreter, const std::vector<Entry*>& entries);

  std::vector<Entry> entries_;
};

}  // namespace memprobe
