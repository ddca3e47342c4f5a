#pragma once

#include <optional>

#include "common/layouts/torch_layout.h"
#include "supervisor/heap/python/objects.h"

namespace memprobe::heap {

/// Reads LibTorch's tensors, storages and graphs. Each pointer is checked against the class in its vtable before it is
/// followed.
class TorchObjects {
 public:
  /// `may_be_saved` is false for the data of a tensor that no graph has saved.
  TorchObjects(PythonObjects& python, std::function<bool(Address)> may_be_saved)
      : python_(python), may_be_saved_(std::move(may_be_saved)) {}

  /// For those three kinds, and for their Python objects. Throws UnknownLayout.
  void visit_references(Address object, ObjectKind kind, const Visitor& visit);

  /// The TensorImpl or StorageImpl of a Python object, or 0.
  Address wrapped_by(Address python, ObjectKind kind);
  Address data_of_tensor(Address tensor);
  Extent storage_of_tensor(Address tensor);
  Elements elements_of(Address tensor);
  /// The function that has packed a tensor which the node has saved, if that gave this object; else 0.
  Address pack_hook_between(Address node, Address packed);
  /// Empty for one on a device.
  Extent host_data_of_storage(Address storage);
  /// 0 if it has none.
  Address gradient_of(Address tensor);
  /// Whether a StorageImpl that is in use lies there.
  bool is_live_storage(Address address);
  /// Whether an operator has changed it, its base or another view of that in place.
  [[nodiscard]] bool was_written(Address tensor) const;
  /// Of a TensorImpl or a StorageImpl.
  [[nodiscard]] std::int32_t use_count_of(Address object) const;

 private:
  enum class Class : std::uint8_t { none, tensor, storage, node, view_meta, saved_hooks };

  [[nodiscard]] std::uint64_t field(Address object, std::int64_t offset = 0) const {
    return python_.field(object, offset);
  }
  Class class_with_vtable(Address vtable);
  bool is_a(Address address, Class wanted);
  void learn_layout(Address tensor, Address python);
  Address gradient_place_of(Address tensor);
  [[nodiscard]] bool holds_its_python_object(Address object) const;
  [[nodiscard]] Extent vector_at(Address place) const;
  [[nodiscard]] bool points_to(Extent fields, Address target) const;
  Extent extent_of_node(Address node);

  void visit_python_object(Address python, const Visitor& visit);
  void visit_pointees(Extent fields, const Visitor& visit) const;
  void visit_saved_within(Extent fields, bool also_in_vectors, const Visitor& visit);
  void visit_from_wrapper(Address python, ObjectKind kind, const Visitor& visit);
  void visit_from_tensor(Address tensor, const Visitor& visit);
  void visit_from_storage(Address storage, const Visitor& visit);
  void visit_from_node(Address node, const Visitor& visit);
  void visit_from_python_node(Address python, const Visitor& visit);

  PythonObjects& python_;
  std::function<bool(Address)> may_be_saved_;
  std::unordered_map<Address, Class> classes_;  ///< by vtable
  std::optional<torch_layout::Tensor> layout_;  ///< learned from the first Python object
  int unknown_tensors_ = 0;
};

}  // namespace memprobe::heap
