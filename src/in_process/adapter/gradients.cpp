// Runs the backward pass of a call.

#include <torch/csrc/autograd/autograd.h>

#include "value.h"

namespace memprobe::adapter {
namespace {

template <typename Visit>
void for_each_dense_tensor(const c10::IValue& held, const Visit& visit) {
  if (held.isList()) {
    for (const c10::IValue& item : held.toListRef()) for_each_dense_tensor(item, visit);
  } else if (held.isTensor() && held.toTensor().defined() && held.toTensor().layout() == at::kStrided &&
             !held.toTensor().is_nested()) {
    visit(held.toTensor());
  }
}

std::vector<at::Tensor> needing_gradients(const c10::IValue& held) {
  std::vector<at::Tensor> tensors;
  for_each_dense_tensor(held, [&](const at::Tensor& tensor) {
    if (tensor.requires_grad()) tensors.push_back(tensor);
  });
  return tensors;
}

/// The value, with the next gradient in the place of each tensor that needs one, and nothing in that of the others.
c10::IValue gradients_like(const c10::IValue& held, std::vector<at::Tensor>::const_iterator& next) {
  if (!held.isList()) return needing_gradients(held).empty() ? c10::IValue() : c10::IValue(*next++);
  c10::impl::GenericList list(c10::AnyType::get());
  for (const c10::IValue& item : held.toListRef()) list.push_back(gradients_like(item, next));
  return list;
}

}  // namespace

bool require_gradients(Value* argument) {
  return shielded([&] {
    for_each_dense_tensor(argument->held, [](const at::Tensor& tensor) {
      if (tensor.is_floating_point() || tensor.is_complex()) tensor.set_requires_grad(true);
    });
    return true;
  });
}

Value* differentiable(const Value* results) {
  return shielded([&] {
    const std::vector<at::Tensor> tensors = needing_gradients(results->held);
    return wrap_list({tensors.begin(), tensors.end()});
  });
}

Value* backward(const Value* outputs, const Value* output_gradients, const Value* inputs, void (*running)(bool)) {
  return shielded([&] {
    const std::vector<at::Tensor> roots = needing_gradients(outputs->held);
    const std::vector<at::Tensor> leaves = needing_gradients(inputs->held);
    std::vector<at::Tensor> seeds;
    for_each_dense_tensor(output_gradients->held, [&](const at::Tensor& seed) { seeds.push_back(seed); });
    std::vector<at::Tensor> gradients;
    if (!roots.empty() && !leaves.empty()) {
      const Running scope(running);
      gradients = torch::autograd::grad(roots, leaves, seeds, false, false, true);
    }
    TORCH_CHECK(std::any_of(gradients.begin(), gradients.end(), [](const at::Tensor& one) { return one.defined(); }),
                "it has no backward pass for these arguments; one that is written in Python is out of reach");
    auto next = gradients.cbegin();
    return wrap(gradients_like(inputs->held, next));
  });
}

}  // namespace memprobe::adapter
