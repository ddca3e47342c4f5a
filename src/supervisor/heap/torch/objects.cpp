#include "supervisor/heap/torch/objects.h"

#include <algorithm>

namespace memprobe::heap {

using namespace torch_layout;

namespace {

constexpr std::uint64_t kMostNodeBytes = 4096;
constexpr std::uint64_t kMostVectorBytes = 16 << 20;

}  // namespace

/// By the Itanium C++ ABI, `type_info` is at `vtable[-1]`. It has a vtable of its own, its name, and then its bases.
TorchObjects::Class TorchObjects::class_with_vtable(Address vtable) {
  constexpr int kMostCxxBases = 16;
  constexpr std::size_t kMostNameBytes = 64;
  const auto name_in = [&](Address type_info) { return python_.memory.text_at(field(type_info, 8), kMostNameBytes); };
  Address type = field(vtable, -8);
  for (int count = 0; count < kMostCxxBases && may_be_pointer(type) && may_be_pointer(field(type)); ++count) {
    const std::string form = name_in(field(field(type), -8));
    if (!form.starts_with("N10__cxxabiv1")) break;
    const std::string name = name_in(type);
    if (name == "N3c1010TensorImplE") return Class::tensor;
    if (name == "N3c1011StorageImplE") return Class::storage;
    if (name == "N5torch8autograd4NodeE") return Class::node;
    if (name == "N5torch8autograd22DifferentiableViewMetaE") return Class::view_meta;
    if (name == "N5torch8autograd20PySavedVariableHooksE") return Class::saved_hooks;
    const bool has_one_base = form.find("__si_class") != std::string::npos;
    if (!has_one_base && form.find("__vmi_class") == std::string::npos) break;
    type = field(type, has_one_base ? 16 : 24);
  }
  return Class::none;
}

bool TorchObjects::is_a(Address address, Class wanted) {
  constexpr std::size_t kMostRemembered = 65'536;
  const Address vtable = may_be_pointer(address) ? field(address) : 0;
  if (!may_be_pointer(vtable)) return false;
  if (const auto known = classes_.find(vtable); known != classes_.end()) return known->second == wanted;
  if (classes_.size() == kMostRemembered) classes_.clear();
  return (classes_[vtable] = class_with_vtable(vtable)) == wanted;
}

std::int32_t TorchObjects::use_count_of(Address object) const {
  return static_cast<std::int32_t>(field(object, kUseCount) % (1U << 30U));
}

Address TorchObjects::data_of_tensor(Address tensor) {
  return content_of(python_.memory, content_of(python_.memory, tensor));
}

Extent TorchObjects::storage_of_tensor(Address tensor) {
  return {data_of_tensor(tensor), size_of_storage(python_.memory, content_of(python_.memory, tensor))};
}

Elements TorchObjects::elements_of(Address tensor) {
  constexpr std::uint64_t kMostRank = 64;
  if (!layout_) return {};
  Elements elements{name_of_element(python_.field<std::uint16_t>(tensor, layout_->data_type))};
  const Address rank_at = tensor + static_cast<unsigned>(layout_->python_object) + 8;
  const std::uint64_t rank = std::min(field(rank_at), kMostRank);
  const Address sizes = rank <= kMostInlineSizes ? rank_at + 8 : field(rank_at + 8);
  for (std::uint64_t axis = 0; axis < rank; ++axis)
    elements.shape.push_back(static_cast<std::int64_t>(field(sizes + 8 * axis)));
  return elements;
}

Address TorchObjects::pack_hook_between(Address node, Address packed) {
  Address hook = 0;
  visit_from_node(node, {[&](const Reference& one) {
                    if (one.target == packed && one.label.form == Label::packed) hook = one.label.value;
                  }});
  return hook;
}

Extent TorchObjects::host_data_of_storage(Address storage) {
  const Address first = first_field_of(python_.memory, storage);
  const bool is_on_host = python_.field<std::uint8_t>(first, kDeviceAfterData) == 0 && field(first) != 0;
  return is_on_host ? Extent{field(first), size_of_storage(python_.memory, storage)} : Extent();
}

/// Older versions have a flag before the pointer.
Address TorchObjects::wrapped_by(Address python, ObjectKind kind) {
  const Class wanted = kind == ObjectKind::tensor ? Class::tensor : Class::storage;
  for (const int offset : {python_.layout.header_bytes(), python_.layout.header_bytes() + 8}) {
    if (is_a(field(python, offset), wanted)) return field(python, offset);
  }
  return 0;
}

/// A tensor that is being made or freed does not point back to its Python object, so one miss proves nothing.
void TorchObjects::learn_layout(Address tensor, Address python) {
  constexpr int kMostMisses = 16;
  for (const Tensor& one : kTensors) {
    if (tensor + static_cast<unsigned>(one.storage) == first_field_of(python_.memory, tensor) &&
        field(tensor, one.python_object) / 2 == python / 2)
      layout_ = one;
  }
  if (!layout_ && ++unknown_tensors_ == kMostMisses) throw UnknownLayout("the tensors of this LibTorch");
}

/// 0 for a tensor without an AutogradMeta. A short string of the newer ABI points into itself.
Address TorchObjects::gradient_place_of(Address tensor) {
  const Address meta = layout_ ? field(tensor, layout_->autograd_meta) : 0;
  if (!may_be_pointer(meta)) return 0;
  return meta +
         (field(meta, kMetaName) == meta + kMetaName + kShortStringData ? kGradAfterNewString : kGradAfterOldString);
}

Address TorchObjects::gradient_of(Address tensor) {
  const Address place = gradient_place_of(tensor);
  return place != 0 && is_a(field(place), Class::tensor) ? field(place) : 0;
}

/// A freed one may keep its vtable, but has no users. An address is far above any count.
bool TorchObjects::is_live_storage(Address address) {
  constexpr std::uint64_t kMostWeakCount = 1 << 12;
  const std::uint64_t counts = field(address, kUseCount) & ~kHasPythonObject;
  return (counts & UINT32_MAX) != 0 && counts >> 32U < kMostWeakCount && is_a(address, Class::storage);
}

bool TorchObjects::was_written(Address tensor) const {
  return layout_ &&
         python_.field<std::uint32_t>(field(tensor, layout_->autograd_meta + kVersionAfterMeta), layout_->storage) != 0;
}

bool TorchObjects::holds_its_python_object(Address object) const {
  return (field(object, kUseCount) & kHasPythonObject) != 0 && use_count_of(object) > 1;
}

/// The elements of the std::vector that lies there, if one may.
Extent TorchObjects::vector_at(Address place) const {
  const Address begin = field(place);
  const Address end = field(place, 8);
  const Address end_of_room = field(place, 16);
  const bool fits = may_be_pointer(begin) && may_be_pointer(end) && begin < end && end <= end_of_room &&
                    end_of_room - begin <= std::min(4 * (end - begin), kMostVectorBytes);
  return fits && python_.memory.is_readable({begin, end - begin}) ? Extent{begin, end - begin} : Extent();
}

bool TorchObjects::points_to(Extent fields, Address target) const {
  for (Address at = fields.begin; at < fields.end(); at += 8) {
    if (field(at) == target) return true;
  }
  return false;
}

/// Each kind of node has its own size. glibc's malloc keeps that before the block, and the next block's header confirms
/// it. Other allocators put blocks of one size side by side, so there the node ends where the next one starts.
Extent TorchObjects::extent_of_node(Address node) {
  constexpr std::uint64_t kChunkFlags = 7;
  constexpr std::uint64_t kSharedCountsBytes = 16;
  constexpr std::uint64_t kMostBytesWithoutHeader = 1024;
  const Address block =
      field(node, 8) == node && field(node, 16) == node - kSharedCountsBytes ? node - kSharedCountsBytes : node;
  const std::uint64_t chunk_bytes = field(block, -8) & ~kChunkFlags;
  if (chunk_bytes % 16 == 0 && chunk_bytes > kLeastNodeBytes && chunk_bytes <= kMostNodeBytes &&
      field(block + chunk_bytes, -8) % 2 == 1)
    return {node, block + chunk_bytes - 8 - node};
  std::uint64_t bytes = kLeastNodeBytes;
  while (bytes < kMostBytesWithoutHeader && !is_a(node + bytes, Class::node)) bytes += 16;
  return {node, bytes};
}

/// Whichever of the two has no other user lives for the sake of its partner.
void TorchObjects::visit_python_object(Address python, const Visitor& visit) {
  const ObjectKind kind = python_.kind_of(python);
  if (kind != ObjectKind::none)
    visit.refers({python, kind, python_.reference_count_of(python) > 1 ? Link::back : Link::plain});
}

void TorchObjects::visit_pointees(Extent fields, const Visitor& visit) const {
  for (Address at = fields.begin; at < fields.end(); at += 8) {
    if (may_be_pointer(field(at))) visit.owns({{field(at)}, Owned::pointee});
  }
}

/// Each kind of node has its own SavedVariables, and gaps between them in which an old pointer may lie.
void TorchObjects::visit_saved_within(Extent fields, bool also_in_vectors, const Visitor& visit) {
  const auto may_be_saved_variable = [&](Address at) {
    return (field(at, kSavedForwardGrad) | field(at, kSavedForwardGrad + 8)) == 0;
  };
  for (Address at = fields.begin; at + kVectorBytes <= fields.end(); at += 8) {
    if (may_be_saved_variable(at) && is_a(field(at), Class::tensor) && may_be_saved_(data_of_tensor(field(at))))
      visit.refers({field(at), ObjectKind::tensor});
    if (const Address packed = is_a(field(at), Class::saved_hooks) ? field(field(at), kPackedInHooks) : 0;
        python_.kind_of(packed) != ObjectKind::none)
      visit.refers({packed, python_.kind_of(packed), Link::plain, {Label::packed, field(field(at), kPackHookInHooks)}});
    const Extent items = also_in_vectors ? vector_at(at) : Extent();
    if (items.size >= kVectorBytes && may_be_saved_variable(items.begin)) visit_saved_within(items, false, visit);
  }
}

/// The flag of older versions is set while the Python object is held and does not hold.
void TorchObjects::visit_from_wrapper(Address python, ObjectKind kind, const Visitor& visit) {
  const Address object = wrapped_by(python, kind);
  if (object == 0) return;
  if (kind == ObjectKind::tensor && !layout_) learn_layout(object, python);
  const int first = python_.layout.header_bytes();
  if (field(python, first) != object && python_.field<char>(python, first) != 0) return;
  const bool is_kept_alive = holds_its_python_object(object) && python_.reference_count_of(python) == 1;
  visit.refers({object, kind, is_kept_alive ? Link::back : Link::plain});
}

void TorchObjects::visit_from_tensor(Address tensor, const Visitor& visit) {
  const Address storage = content_of(python_.memory, tensor);
  if (is_a(storage, Class::storage)) visit.refers({storage, ObjectKind::storage, Link::base});
  if (!layout_) return;
  // A sparse tensor has no storage. Its indices and values follow the fields of any tensor.
  for (int offset = 0; storage == 0 && offset < kSparsePartsAfterTypeTo; offset += 8) {
    if (const Address part = field(tensor, layout_->data_type + offset); is_a(part, Class::tensor))
      visit.refers({part, ObjectKind::tensor});
  }
  visit.owns({{tensor, static_cast<unsigned>(layout_->data_type)}});
  visit_pointees({tensor, static_cast<unsigned>(layout_->python_object)}, visit);
  const auto scalar_type = python_.field<std::uint16_t>(tensor, layout_->data_type);
  visit.owns({{data_of_tensor(tensor), field(tensor, layout_->numel) * bytes_of_element(scalar_type)}, Owned::data});
  // Older versions set the lowest bit while the tensor holds its Python object.
  const Address python = field(tensor, layout_->python_object);
  if (python % 2 != 0 || holds_its_python_object(tensor)) visit_python_object(python - python % 2, visit);
  const Address gradient = gradient_place_of(tensor);
  if (gradient == 0) return;
  if (is_a(field(gradient), Class::tensor)) visit.refers({field(gradient), ObjectKind::tensor});
  if (const Address node = field(gradient, kGradFnAfterGrad); is_a(node, Class::node))
    visit.refers({node, ObjectKind::node});
  if (!is_a(field(tensor, layout_->autograd_meta), Class::view_meta)) return;
  for (int offset = kAccumulatorAfterGradTo; offset < kViewBaseAfterGradTo; offset += 8) {
    const Address base = field(gradient, offset);
    if (is_a(base, Class::tensor) && content_of(python_.memory, base) == storage)
      return visit.refers({base, ObjectKind::tensor, Link::base});
  }
}

void TorchObjects::visit_from_storage(Address storage, const Visitor& visit) {
  visit.owns({{storage, kStoragePythonObjectFrom}});
  const Address first = first_field_of(python_.memory, storage);
  visit.owns({{field(first), UINT64_MAX}, Owned::data});
  const auto read_data = [&] {
    return std::tuple(field(first), size_of_storage(python_.memory, storage),
                      python_.field<std::uint16_t>(first, kDeviceAfterData));
  };
  const auto [data, size_bytes, device] = read_data();
  // One that was being made or freed has stale fields. No mapping bounds a device's bytes, so those are read twice.
  const bool is_on_host = (device & UINT8_MAX) == 0;
  if (!is_on_host) {
    python_.memory.forget(storage);
    python_.memory.forget(first + kSizeAfterData);
  }
  if (is_on_host || (is_a(storage, Class::storage) && read_data() == std::tuple(data, size_bytes, device)))
    visit.owns({{data, size_bytes}, Owned::storage, device});
  // `from_numpy` and `frombuffer` keep their argument in the function that frees the data.
  const Address context = field(first, kContextAfterData);
  for (const Context& form : kFunctionContexts) {
    if (context == field(first) || field(context, form.data) != field(first)) continue;
    const Address owner = field(context, form.function);
    const ObjectKind kind = python_.kind_of(owner);
    if (kind == ObjectKind::array || kind == ObjectKind::bytes || kind == ObjectKind::bytearray)
      visit.refers({owner, kind, Link::base});
  }
  if (!holds_its_python_object(storage)) return;
  for (int offset = kStoragePythonObjectFrom; offset < kStoragePythonObjectTo; offset += 8) {
    const Address python = field(storage, offset);
    if (python_.kind_of(python) == ObjectKind::python_storage && wrapped_by(python, ObjectKind::storage) == storage)
      return visit_python_object(python, visit);
  }
}

void TorchObjects::visit_from_node(Address node, const Visitor& visit) {
  constexpr std::uint64_t kOwnFieldsOfSmallNode = 160;
  const auto visit_if_its_object = [&](Address python) {
    if (python_.kind_of(python) == ObjectKind::python_node &&
        points_to({python, python_.type_of(python).fixed_bytes}, node))
      visit_python_object(python, visit);
  };
  int place = kNodeEdgesFrom;
  while (place < kNodeEdgesTo && vector_at(node + static_cast<unsigned>(place)).size == 0) place += 8;
  const Extent edges = place < kNodeEdgesTo ? vector_at(node + static_cast<unsigned>(place)) : Extent();
  for (Address at = edges.begin; at < edges.end();
       at += field(node, 8) == node ? kSharedEdgeBytes : kIntrusiveEdgeBytes) {
    if (is_a(field(at), Class::node)) visit.refers({field(at), ObjectKind::node});
  }
  const Extent fields = extent_of_node(node);
  visit.owns({fields});
  visit_pointees(fields, visit);
  const Extent own{node + kLeastNodeBytes, std::max<std::uint64_t>(fields.size, kLeastNodeBytes) - kLeastNodeBytes};
  visit_saved_within(own, true, visit);
  // A node without edges is a leaf's, and holds that. One for a function in Python holds its object.
  const Address object = field(node, place + kVectorBytes);
  if (edges.size != 0) visit_if_its_object(object);
  for (Address at = own.begin; at < own.begin + std::min(own.size, kOwnFieldsOfSmallNode); at += 8) {
    if (edges.size != 0 && field(at) != object) visit_if_its_object(field(at));
    const Address gradient = edges.size == 0 && is_a(field(at), Class::tensor) ? gradient_place_of(field(at)) : 0;
    if (gradient != 0 &&
        points_to({gradient + kGradFnAfterGrad + 8, kAccumulatorAfterGradTo - kGradFnAfterGrad - 8}, node))
      return visit.refers({field(at), ObjectKind::tensor});
  }
}

void TorchObjects::visit_from_python_node(Address python, const Visitor& visit) {
  const PythonType& type = python_.type_of(python);
  const Extent fields{python, std::min<std::uint64_t>(type.fixed_bytes, kMostNodeBytes)};
  const bool is_function = type.is_of_class_statement;
  const Link link = is_function && python_.reference_count_of(python) == 1 ? Link::back : Link::plain;
  if (is_function) visit_saved_within(fields, true, visit);
  for (Address at = python + static_cast<unsigned>(python_.layout.header_bytes()); at < fields.end(); at += 8) {
    if (is_a(field(at), Class::node)) visit.refers({field(at), ObjectKind::node, link});
  }
}

void TorchObjects::visit_references(Address object, ObjectKind kind, const Visitor& visit) {
  switch (kind) {
    case ObjectKind::python_tensor: return visit_from_wrapper(object, ObjectKind::tensor, visit);
    case ObjectKind::python_storage: return visit_from_wrapper(object, ObjectKind::storage, visit);
    case ObjectKind::python_node: return visit_from_python_node(object, visit);
    case ObjectKind::tensor: return visit_from_tensor(object, visit);
    case ObjectKind::storage: return visit_from_storage(object, visit);
    case ObjectKind::node: return visit_from_node(object, visit);
    default: return;
  }
}

}  // namespace memprobe::heap
