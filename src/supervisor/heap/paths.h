#pragma once

#include "memprobe/holder.h"
#include "supervisor/heap/python/code.h"
#include "supervisor/heap/variables.h"

namespace memprobe::heap {

/// Puts paths into words. Reports are sent to other people, so a key or an attribute is shown only if it is a name from
/// the program's source.
class PathFinder {
 public:
  PathFinder(HeapObjects heap, const ObjectGraph& graph, const Variables& variables)
      : heap_(heap), graph_(graph), variables_(variables), source_names_(heap.python) {}

  /// The steps from a variable to a walked object; for garbage, those round the cycle that holds it.
  HolderPath path_to(std::uint32_t object);
  /// Where that path starts, for a piece of garbage.
  [[nodiscard]] std::uint32_t start_of_cycle(std::uint32_t object) const;

 private:
  class Writer;

  /// The text of a string that is such a name, or nothing. `classes` are those of the objects that lead to it.
  std::string name_in_source(Address string, const std::vector<Address>& classes);
  /// With its module and its class, as far as the object says them.
  std::string name_of_function(Address function);
  /// For a path that is better told by what it is than by its steps. `objects` are those on it, from its start.
  HolderPath by_its_cache(std::span<const WalkedObject> objects);
  HolderPath by_its_cause(std::span<const WalkedObject> cycle);
  Label label_between(const WalkedObject& from, Address target);

  HeapObjects heap_;
  const ObjectGraph& graph_;
  const Variables& variables_;
  SourceNames source_names_;
  bool knows_functions_ = false;
};

}  // namespace memprobe::heap
