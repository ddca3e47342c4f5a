#include "supervisor/heap/torch/optimizers.h"

#include <unordered_set>

namespace memprobe::heap {
namespace {

constexpr int kMostDepth = 8;
constexpr std::size_t kMostObjectsOfState = 1 << 20;

/// An optimizer may keep its state in objects of its own, but these lead on to the rest of the program.
bool leads_away(ObjectKind kind) {
  using enum ObjectKind;
  return is_leaf(kind) || kind == type || kind == module || kind == function || kind == method || kind == frame ||
         kind == generator || kind == nn_module;
}

void add_tensors_below(HeapObjects heap, std::vector<Address> level, std::unordered_set<Address>& seen,
                       std::vector<Extent>& data) {
  std::vector<Address> next;
  const Visitor gather{[&](const Reference& one) { leads_away(one.kind) ? void() : next.push_back(one.target); }};
  for (int depth = 0; depth < kMostDepth; ++depth, level = std::exchange(next, {})) {
    for (const Address object : level) {
      if (seen.size() == kMostObjectsOfState || !seen.insert(object).second) continue;
      const ObjectKind kind = heap.python.kind_of(object);
      if (kind == ObjectKind::python_tensor) {
        data.push_back(heap.torch.storage_of_tensor(heap.torch.wrapped_by(object, ObjectKind::tensor)));
        // A subclass of Tensor may wrap others, as quantized state does.
        if (const std::string type = heap.python.type_name_of(object); type == "Tensor" || type == "Parameter")
          continue;
      }
      visit_python_references(heap.python, object, kind, gather);
    }
  }
}

void add_tensors_of_optimizer(HeapObjects heap, Address optimizer, OptimizerTensors& tensors) {
  const Address groups = attribute_of(heap.python, optimizer, "param_groups");
  if (groups == 0) return;
  std::vector<Address> trained;
  for (const Address group : heap.python.copy_items_of(groups))
    trained.push_back(heap.python.entry_named(group, "params"));
  std::unordered_set<Address> seen;
  add_tensors_below(heap, trained, seen, tensors.trained);
  add_tensors_below(heap, {optimizer}, seen, tensors.state);
}

}  // namespace

OptimizerTensors tensors_of_optimizers_in(HeapObjects heap, const ObjectGraph& graph) {
  OptimizerTensors tensors;
  for (const WalkedObject& object : graph.objects()) {
    if (object.kind == ObjectKind::optimizer) add_tensors_of_optimizer(heap, object.address, tensors);
  }
  return tensors;
}

}  // namespace memprobe::heap
