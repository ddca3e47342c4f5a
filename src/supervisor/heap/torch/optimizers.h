#pragma once

#include "supervisor/heap/graph.h"

namespace memprobe::heap {

/// The data of the tensors' storages.
struct OptimizerTensors {
  std::vector<Extent> trained;
  std::vector<Extent> state;
};

/// What each walked `torch.optim.Optimizer` holds. Any other object of such a name adds nothing.
OptimizerTensors tensors_of_optimizers_in(HeapObjects heap, const ObjectGraph& graph);

}  // namespace memprobe::heap
