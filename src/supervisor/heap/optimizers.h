#pragma once

#include "supervisor/heap/heap_objects.h"

namespace memprobe::heap {

/// The addresses of the tensors' data.
struct OptimizerTensors {
  std::vector<Address> trained;
  std::vector<Address> state;
};

/// Adds what a `torch.optim.Optimizer` holds. Any other object of such a name adds nothing.
void add_tensors_of_optimizer(HeapObjects heap, Address optimizer, OptimizerTensors& tensors);

}  // namespace memprobe::heap
