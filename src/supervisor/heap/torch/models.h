#pragma once

// The modules and the data loaders that a walk has met.

#include "supervisor/heap/graph.h"

namespace memprobe::heap {

struct WalkedModule {
  Address address = 0;
  std::uint32_t object = kNoObject;   ///< its number in the walk
  std::optional<std::size_t> parent;  ///< its position in the same list, which is an earlier one
  std::string key;                    ///< under which that has it
  std::string class_name;
  bool has_checkpoint_switch = false;  ///< of Transformers or timm
  bool is_training = false;
  // The data of its own parameters, and of what optimizers keep for those.
  std::vector<Extent> parameters;
  std::vector<Extent> state;
};

std::vector<WalkedModule> modules_in(HeapObjects heap, const ObjectGraph& graph);

/// The highest of any DataLoader that has workers, or 0.
std::uint32_t prefetch_factor_in(HeapObjects heap, const ObjectGraph& graph);

}  // namespace memprobe::heap
