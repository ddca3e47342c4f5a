#pragma once

#include "supervisor/heap/python/references.h"
#include "supervisor/heap/torch/objects.h"

namespace memprobe::heap {

/// The objects of a process, whether Python's or LibTorch's.
struct HeapObjects {
  PythonObjects& python;
  TorchObjects& torch;

  void visit(Address object, ObjectKind kind, const Visitor& visitor) const {
    torch.visit_references(object, kind, visitor);
    if (is_pythons(kind)) visit_python_references(python, object, kind, visitor);
  }

  /// A running program may soon replace a tensor, an array or a long string. This copies all the way to its data while
  /// the reference to it is fresh, and says whether there is much of that.
  bool read_ahead(Address object, ObjectKind kind, int steps = 3) const {  // NOLINT(modernize-use-nodiscard)
    constexpr std::uint64_t kMuchBytes = 64 << 10;
    bool has_much = false;
    const auto read_ends = [&](const Owned& owned) {
      if (owned.extent.size < kMuchBytes || owned.form == Owned::data) return;
      has_much = true;
      if (owned.device == 0) python.memory.is_newly_mapped(owned.extent);
    };
    if (is_leaf(kind) && python.length_of(object) >= kMuchBytes) read_ends({python.extent_of(object)});
    if (kind < ObjectKind::array || kind > ObjectKind::storage || steps == 0) return has_much;
    visit(object, kind,
          {[&](const Reference& one) { has_much |= read_ahead(one.target, one.kind, steps - 1); }, read_ends});
    return has_much;
  }

  /// 0 for a node, whose count is not known.
  [[nodiscard]] std::int32_t reference_count_of(Address object, ObjectKind kind) const {
    if (is_pythons(kind)) return python.reference_count_of(object);
    return kind == ObjectKind::node ? 0 : torch.use_count_of(object);
  }
};

}  // namespace memprobe::heap
