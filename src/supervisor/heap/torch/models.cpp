#include "supervisor/heap/torch/models.h"

#include <unordered_set>

#include "common/base/text.h"

namespace memprobe::heap {
namespace {

constexpr std::size_t kMostKeyBytes = 60;

void visit_table(PythonObjects& python, Address object, const char* name, const PythonObjects::EntryVisitor& visit) {
  const Address table = attribute_of(python, object, name);
  if (python.kind_of(table) == ObjectKind::dict) python.visit_entries(table, visit);
}

/// A subclass may keep its data in a tensor in one of its slots, as DTensor does.
void add_data_of(HeapObjects heap, Address tensor, std::vector<Extent>& data) {
  if (heap.python.kind_of(tensor) != ObjectKind::python_tensor) return;
  const auto add = [&](Address one) {
    data.push_back(heap.torch.storage_of_tensor(heap.torch.wrapped_by(one, ObjectKind::tensor)));
  };
  add(tensor);
  if (data.back().begin != 0) return;
  const auto add_slot = [&](const Reference& one) {
    if (one.label.form == Label::offset && one.kind == ObjectKind::python_tensor) add(one.target);
  };
  visit_python_references(heap.python, tensor, ObjectKind::python_tensor, {add_slot});
}

/// By the object of each parameter.
std::unordered_map<Address, std::vector<Extent>> state_in(HeapObjects heap, const ObjectGraph& graph) {
  std::unordered_map<Address, std::vector<Extent>> state;
  for (const WalkedObject& object : graph.objects()) {
    if (object.kind != ObjectKind::optimizer) continue;
    visit_table(heap.python, object.address, "state", [&](Address parameter, Address own) {
      if (heap.python.kind_of(own) == ObjectKind::dict)
        heap.python.visit_entries(own,
                                  [&](Address /*name*/, Address value) { add_data_of(heap, value, state[parameter]); });
    });
  }
  return state;
}

}  // namespace

std::vector<WalkedModule> modules_in(HeapObjects heap, const ObjectGraph& graph) {
  PythonObjects& python = heap.python;
  std::vector<WalkedModule> modules;
  std::unordered_set<Address> children;
  for (std::uint32_t number = 1; number < graph.objects().size(); ++number) {
    const WalkedObject& object = graph.objects()[number];
    if (object.kind != ObjectKind::nn_module) continue;
    modules.push_back({object.address, number});
    visit_table(python, object.address, "_modules", [&](Address /*key*/, Address child) { children.insert(child); });
  }
  std::erase_if(modules, [&](const WalkedModule& one) { return children.contains(one.address); });
  std::unordered_map<Address, std::vector<Extent>> state = state_in(heap, graph);
  // A module or a parameter that two share is the first one's.
  std::unordered_set<Address> seen;
  for (std::size_t position = 0; position < modules.size(); ++position) {
    const Address address = modules[position].address;
    modules[position].class_name = printable(python.type_name_of(address));
    modules[position].has_checkpoint_switch = attribute_of(python, address, "gradient_checkpointing") != 0 ||
                                              attribute_of(python, address, "grad_checkpointing") != 0;
    modules[position].is_training = python.small_number_of(attribute_of(python, address, "training")) == 1;
    visit_table(python, address, "_parameters", [&](Address /*name*/, Address parameter) {
      if (!seen.insert(parameter).second) return;
      add_data_of(heap, parameter, modules[position].parameters);
      std::ranges::copy(state[parameter], std::back_inserter(modules[position].state));
    });
    visit_table(python, address, "_modules", [&](Address key, Address child) {
      if (python.kind_of(child) == ObjectKind::nn_module && seen.insert(child).second)
        modules.push_back({child, kNoObject, position, printable(python.text_of(key, kMostKeyBytes))});
    });
  }
  return modules;
}

std::uint32_t prefetch_factor_in(HeapObjects heap, const ObjectGraph& graph) {
  std::uint32_t most = 0;
  for (const WalkedObject& object : graph.objects()) {
    for (const char* start : {"", "_"}) {
      const auto number = [&](const std::string& name) {
        return heap.python.small_number_of(attribute_of(heap.python, object.address, start + name)).value_or(0);
      };
      if (object.kind == ObjectKind::data_loader && number("num_workers") != 0)
        most = std::max(most, number("prefetch_factor"));
    }
  }
  return most;
}

}  // namespace memprobe::heap
