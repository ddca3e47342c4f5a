#pragma once

#include "common/base/own_packages.h"
#include "supervisor/heap/graph.h"
#include "supervisor/heap/python/frames.h"

namespace memprobe::heap {

struct ProgramVariable {
  Address name = 0;
  Address globals = 0;
  Address code = 0;  ///< that is running with it as its own; else 0
  int offset = 0;    ///< of the instruction that is running there
  bool is_local = false;
  bool is_shared = false;  ///< other code than that may read it
};

/// Where a walk starts: the variables of each thread's frames, and of modules.
class Variables {
 public:
  /// It reads the threads at once, as they change soonest.
  Variables(PythonObjects& python, ObjectGraph& graph, OwnPackages own_packages = {});

  /// Follows all that they lead to, the user's first, except for the modules and classes of libraries.
  void walk_from_programs();
  /// Follows what unfinished expressions may hold.
  void walk_from_temporaries();
  void walk_from_libraries();
  /// In place of those three, for a walk over everything. What lives longest comes first, so that a holder keeps its
  /// name whatever the process is doing: modules, and then frames from the outermost on.
  void walk_from_oldest_of_users();
  void walk_from_oldest_of_libraries();

  [[nodiscard]] const ProgramVariable& numbered(std::uint64_t number) const { return variables_.at(number); }
  [[nodiscard]] const std::vector<RunningFrame>& frames() const { return threads_.frames; }

 private:
  /// The names that IPython gives a cell's value come after the user's, and after `Out` and `_` come their aliases.
  enum class NameRank : std::uint8_t { own, last_value, alias };

  static NameRank rank_in_notebook(std::string_view name);
  std::string file_of(const RunningFrame& frame);
  [[nodiscard]] bool is_users(const std::string& file) const;
  void add(const ProgramVariable& variable, Tier tier, const Reference& value);
  void add_names(ProgramVariable variable, Tier tier, NameRank rank);
  void add_users_globals(Address globals, const RunningFrame* frame);
  void add_users_modules();
  void add_all_users_globals();
  /// An argument passes, so the outer frames come first. It calls `walk` with the first object of each frame.
  void add_frames(Tier tier, const std::function<void(std::size_t)>& walk);
  void read_ahead();
  void add_handled_exceptions();
  void add_exceptions();

  PythonObjects& python_;
  ObjectGraph& graph_;
  RunningThreads threads_;
  OwnPackages own_packages_;
  std::vector<ProgramVariable> variables_;
  Address notebook_globals_ = 0;
  bool prefers_last_values_ = true;  ///< `_` to `Out`
};

}  // namespace memprobe::heap
