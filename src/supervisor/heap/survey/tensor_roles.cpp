#include "supervisor/heap/survey/tensor_roles.h"

#include "supervisor/heap/torch/optimizers.h"

namespace memprobe::heap {
namespace {

/// A subclass of Tensor, such as a shard of FSDP's, has its data in the tensors among its attributes.
void visit_data_of(HeapObjects heap, Address python, bool may_wrap, const std::function<void(Address)>& visit) {
  if (heap.python.kind_of(python) != ObjectKind::python_tensor) return;
  visit(heap.torch.data_of_tensor(heap.torch.wrapped_by(python, ObjectKind::tensor)));
  if (!may_wrap || heap.python.type_name_of(python) == "Parameter") return;
  const auto visit_part = [&](Address /*name*/, Address part) { visit_data_of(heap, part, false, visit); };
  visit_python_references(heap.python, python, ObjectKind::python_tensor, {[&](const Reference& one) {
                            if (one.label.form == Label::attributes) heap.python.visit_entries(one.target, visit_part);
                            visit_part(0, one.target);
                          }});
}

}  // namespace

TensorRoles::TensorRoles(HeapObjects heap, const ObjectGraph& graph) {
  for (const WalkedObject& object : graph.objects()) {
    if (object.kind == ObjectKind::tensor)
      add(heap.torch.data_of_tensor(heap.torch.gradient_of(object.address)), Role::gradients);
    if (object.kind == ObjectKind::python_tensor && heap.python.type_name_of(object.address) == "Parameter")
      visit_data_of(heap, object.address, false, [&](Address data) { add(data, Role::parameters); });
    const Address parameters =
        object.kind == ObjectKind::nn_module ? attribute_of(heap.python, object.address, "_parameters") : 0;
    if (heap.python.kind_of(parameters) != ObjectKind::dict) continue;
    heap.python.visit_entries(parameters, [&](Address /*name*/, Address parameter) {
      visit_data_of(heap, parameter, true, [&](Address data) {
        add(data, Role::parameters);
        if (object.through != kNoPath) in_models_.insert(data);
      });
    });
  }
  const OptimizerTensors tensors = tensors_of_optimizers_in(heap, graph);
  for (const Extent data : tensors.trained) add(data.begin, Role::parameters);
  for (const Extent data : tensors.state) add(data.begin, Role::optimizer);
}

void TensorRoles::add(Address data, Role role) {
  Role& known = roles_.try_emplace(data, role).first->second;
  known = std::min(known, role);
}

Role TensorRoles::of(Address data, bool is_only_in_graphs) const {
  const auto known = roles_.find(data);
  return known != roles_.end() ? known->second : (is_only_in_graphs ? Role::activations : Role::tensors);
}

}  // namespace memprobe::heap
