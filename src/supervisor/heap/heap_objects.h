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

  /// 0 for a node, whose count is not known.
  [[nodiscard]] std::int32_t reference_count_of(Address object, ObjectKind kind) const {
    if (is_pythons(kind)) return python.reference_count_of(object);
    return kind == ObjectKind::node ? 0 : torch.use_count_of(object);
  }
};

}  // namespace memprobe::heap
