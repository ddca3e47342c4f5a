#pragma once

#include "supervisor/heap/heap_objects.h"

namespace memprobe::heap {

/// The data of the tensors' storages.
struct OptimizerTensors {
  std::vector<Extent> trained;
  std::vector<Extent> state;
};

/// Adds what a `torch.optim.Optimizer` holds. Any other object of such a name adds nothing.
void add_tensors_of_optimizer(HeapObjects heap, Address optimizer, OptimizerTensors& tensors);

}  // namespace memprobe::heap
