#include "in_process/program/counting/peak/layers.h"

#include "in_process/program/counting/growth/activity.h"
#include "in_process/program/counting/peak/peak.h"
#include "in_process/program/counting/sites.h"
#include "in_process/program/python/interpreter.h"
#include "in_process/program/python/stacks.h"

namespace memprobe::guard {
namespace {

/// A later node may take the place.
struct NodeMaker {
  std::atomic<std::uint64_t> hash_and_stack;  ///< the upper half of the node's hash, and the Python stack
  std::atomic<std::uint64_t> module;
  std::atomic<std::uint64_t> module_type;
  std::atomic<std::uint64_t> finished;
};

constinit struct {
  std::array<NodeMaker, 65'536> makers;
  std::array<std::atomic<std::uint32_t>, 4096> stacks_that_ran;  ///< some of them, to spare the lock
  std::atomic<std::uint64_t> nodes_run;
} graphs{};

constinit thread_local struct {
  Layer node;       ///< that is running
  Layer last_node;  ///< that has run
  RunningModule last_module;
  std::uint64_t finished;
  std::uint64_t nodes_run;  ///< by any thread, at the last work of a forward pass
} thread_layers{};

NodeMaker& maker_of_node(const void* node) { return graphs.makers[mix(0, address_of(node)) % graphs.makers.size()]; }

std::uint64_t upper_hash_of(const void* node) { return mix(0, address_of(node)) >> 32U; }

/// A module has finished when work goes on further out. What follows a backward pass does not use its output.
Layer forward_layer() {
  auto& own = thread_layers;
  const RunningModule running = innermost_module(python_thread());
  const RunningModule last = std::exchange(own.last_module, running);
  if (running.object != last.object) own.finished = running.depth < last.depth ? last.object : 0;
  if (const std::uint64_t count = graphs.nodes_run.load(kRelaxed); std::exchange(own.nodes_run, count) != count)
    own.finished = 0;
  return {running.object, running.type, own.finished};
}

void note_that_it_ran(std::uint32_t stack) {
  if (stack == 0 || in_allocator ||
      graphs.stacks_that_ran[stack % graphs.stacks_that_ran.size()].exchange(stack, kRelaxed) == stack)
    return;
  with_counts([&](Counts& counts) {
    if (const std::uint32_t site = site_of_line(counts, stack); site != kNoSite)
      note_graph_fate(counts, site, GraphFate::ran);
  });
}

}  // namespace

/// A checkpoint runs modules within a node.
Layer running_layer(std::uint32_t python_stack) {
  const Layer& node = thread_layers.node;
  if (node.node_type == nullptr) return forward_layer();
  const RunningModule running = is_backward_pass(python_stack) ? RunningModule() : innermost_module(python_thread());
  return running.object != 0 ? Layer{running.object, running.type} : node;
}

void note_maker_of_node(const void* node) {
  if (in_allocator) return;
  const RecursionGuard guard;
  const Layer layer = forward_layer();
  NodeMaker& maker = maker_of_node(node);
  maker.hash_and_stack.store(upper_hash_of(node) << 32U | current_python_stack(), kRelaxed);
  maker.module.store(layer.module, kRelaxed);
  maker.module_type.store(layer.module_type, kRelaxed);
  maker.finished.store(layer.finished, kRelaxed);
}

/// By the Itanium C++ ABI, `type_info` is at `vtable[-1]`, and its name is its second word.
RunningNode::RunningNode(const void* node) : outer_(thread_layers.node) {
  auto& own = thread_layers;
  const char* type = field<const char*>(field(field(address_of(node), 0), -8), 8);
  const NodeMaker& maker = maker_of_node(node);
  const std::uint64_t hash_and_stack = maker.hash_and_stack.load(kRelaxed);
  own.node = {};
  if (std::string_view(type).ends_with("AccumulateGradE")) {
    own.node = own.last_node;  // it has no maker, and runs as soon as its gradient is there
  } else if (hash_and_stack >> 32U == upper_hash_of(node)) {
    own.node = {maker.module.load(kRelaxed), maker.module_type.load(kRelaxed), maker.finished.load(kRelaxed),
                static_cast<std::uint32_t>(hash_and_stack)};
    note_that_it_ran(own.node.maker_stack);
  }
  own.node.node_type = type;
  own.last_node = own.node;
  graphs.nodes_run.fetch_add(1, kRelaxed);
}

RunningNode::~RunningNode() { thread_layers.node = outer_; }

}  // namespace memprobe::guard
