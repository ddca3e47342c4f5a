#pragma once

// Tells which `nn.Module` a thread works for. In a backward pass that is the one whose forward pass made the node.

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

/// That of this thread, which has that Python stack.
Layer running_layer(std::uint32_t python_stack);

void note_maker_of_node(const void* node);

/// Stands while a node runs. It also tells the lines whose nodes have run, since no_grad around one of those would
/// break the training.
class RunningNode {
 public:
  explicit RunningNode(const void* node);
  RunningNode(const RunningNode&) = delete;
  RunningNode& operator=(const RunningNode&) = delete;
  ~RunningNode();

 private:
  Layer outer_;
};

}  // namespace memprobe::guard
