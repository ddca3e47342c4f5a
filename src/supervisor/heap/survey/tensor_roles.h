#pragma once

#include <unordered_map>
#include <unordered_set>

#include "memprobe/role.h"
#include "supervisor/heap/graph.h"

namespace memprobe::heap {

/// What the walked modules and optimizers say of storages, each of which goes by the address of its data.
class TensorRoles {
 public:
  TensorRoles(HeapObjects heap, const ObjectGraph& graph);

  [[nodiscard]] Role of(Address data, bool is_only_in_graphs) const;
  /// Whether a module that is no garbage has it as a parameter.
  [[nodiscard]] bool is_in_a_model(Address data) const { return in_models_.contains(data); }

 private:
  void add(Address data, Role role);

  std::unordered_map<Address, Role> roles_;
  std::unordered_set<Address> in_models_;
};

}  // namespace memprobe::heap
