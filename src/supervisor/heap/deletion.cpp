#include "supervisor/heap/deletion.h"

#include <unordered_map>

namespace memprobe::heap {
namespace {

constexpr std::size_t kMostObjectsFreed = 1 << 18;

bool runs_code_when_freed(PythonObjects& python, Address object) {
  const std::int64_t weak_list = python.type_of(object).weak_list_offset;
  return python.field(python.field(object, python.layout.ob_type), python.layout.tp_finalize) != 0 ||
         (weak_list != 0 && python.field(object, weak_list) != 0);
}

}  // namespace

/// It frees them on paper, each once its last referrer has gone. A larger family is taken to have no cycle.
bool is_freed_quietly(HeapObjects heap, const ObjectGraph& graph, std::uint32_t owner) {
  std::unordered_map<Address, int> referrers;
  for (const WalkedObject& object : graph.objects()) {
    if (object.owner != owner || !object.is_expanded || !is_pythons(object.kind) || is_leaf(object.kind)) continue;
    if (runs_code_when_freed(heap.python, object.address)) return false;
    if (referrers.size() < kMostObjectsFreed) referrers[object.address] = 0;
  }
  if (referrers.size() == kMostObjectsFreed) return true;
  std::vector<Address> unreferenced;
  const auto count_references_from = [&](Address object, int change) {
    visit_python_references(heap.python, object, heap.python.kind_of(object), {[&](const Reference& reference) {
                              const auto target = referrers.find(reference.target);
                              if (target == referrers.end() || reference.link == Link::borrowed) return;
                              if ((target->second += change) == 0) unreferenced.push_back(target->first);
                            }});
  };
  for (const auto& [object, count] : referrers) count_references_from(object, 1);
  for (const auto& [object, count] : referrers) {
    if (count == 0) unreferenced.push_back(object);
  }
  std::size_t freed = 0;
  while (freed < unreferenced.size()) count_references_from(unreferenced[freed++], -1);
  return freed == referrers.size();
}

}  // namespace memprobe::heap
