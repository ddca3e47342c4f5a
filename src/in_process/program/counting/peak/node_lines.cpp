#include "in_process/program/counting/peak/node_lines.h"

#include "in_process/program/counting/peak/peak.h"
#include "in_process/program/counting/sites.h"
#include "in_process/program/python/stacks.h"

namespace memprobe::guard {
namespace {

constinit struct {
  /// The upper half of a node's hash, and the Python stack that made it. A later node may take the place.
  std::array<std::atomic<std::uint64_t>, 65'536> makers;
  std::array<std::atomic<std::uint32_t>, 4096> stacks_that_ran;  ///< some of them, to spare the lock
} node_lines{};

}  // namespace

void note_line_of_node(const void* node) {
  if (in_allocator) return;
  const RecursionGuard guard;
  const std::uint64_t hash = mix(0, address_of(node));
  node_lines.makers[hash % node_lines.makers.size()].store(hash >> 32U << 32U | current_python_stack(), kRelaxed);
}

void note_node_that_runs(const void* node) {
  const std::uint64_t hash = mix(0, address_of(node));
  const std::uint64_t maker = node_lines.makers[hash % node_lines.makers.size()].load(kRelaxed);
  const auto stack = static_cast<std::uint32_t>(maker);
  if (maker >> 32U != hash >> 32U || stack == 0 || in_allocator ||
      node_lines.stacks_that_ran[stack % node_lines.stacks_that_ran.size()].exchange(stack, kRelaxed) == stack)
    return;
  with_counts([&](Counts& counts) {
    if (const std::uint32_t site = site_of_line(counts, stack); site != kNoSite)
      note_graph_fate(counts, site, GraphFate::ran);
  });
}

}  // namespace memprobe::guard
