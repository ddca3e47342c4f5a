#include "in_process/program/holders/torch_objects.h"

#include "in_process/guard/address_table.h"
#include "in_process/guard/signals.h"
#include "in_process/program/holders/live_blocks.h"
#include "in_process/program/holders/python_objects.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

enum class TorchClass : std::uint8_t { none, tensor, storage, node, view_meta };

/// From 2.10 on, this bit of a count says that a Python object exists, which LibTorch holds while it has other users.
constexpr std::uintptr_t kHasPythonObject = std::uintptr_t{1} << 63U;
constexpr std::size_t kMostNodeWords = 512;
constexpr std::size_t kMostVectorBytes = 16 << 20;

constinit AddressTable<TorchClass> classes_by_table;
/// Where a TensorImpl has its Python object. It is learned from the first of those.
constinit std::size_t python_tensor_word = 0;

std::uintptr_t word(std::uintptr_t object, std::size_t index) {
  return field(object, static_cast<std::ptrdiff_t>(8 * index));
}

/// By the Itanium C++ ABI, a type's description lies before its table, and leads to those of its bases.
TorchClass class_with_table(std::uintptr_t table) {
  const auto name_in = [](std::uintptr_t description) { return std::string_view(field<const char*>(description, 8)); };
  for (std::uintptr_t type = field(table, -8); may_be_pointer(type) && may_be_pointer(word(type, 0));) {
    const std::string_view form = name_in(field(word(type, 0), -8));
    if (!form.starts_with("N10__cxxabiv1")) break;
    const std::string_view name = name_in(type);
    if (name == "N3c1010TensorImplE") return TorchClass::tensor;
    if (name == "N3c1011StorageImplE") return TorchClass::storage;
    if (name == "N5torch8autograd4NodeE") return TorchClass::node;
    if (name == "N5torch8autograd22DifferentiableViewMetaE") return TorchClass::view_meta;
    if (!has_any(form, {"__si_class", "__vmi_class"})) break;
    type = word(type, has_any(form, {"__si_class"}) ? 2 : 3);
  }
  return TorchClass::none;
}

bool is_a(std::uintptr_t address, TorchClass wanted) {
  std::uintptr_t table = 0;
  if (!may_be_pointer(address) || faults([&] { table = word(address, 0); }) || !may_be_pointer(table)) return false;
  if (const TorchClass* known = classes_by_table.find(table)) return *known == wanted;
  TorchClass found = TorchClass::none;
  faults([&] { found = class_with_table(table); });
  classes_by_table.insert(table, found);
  return found == wanted;
}

/// A TensorImpl and a StorageImpl start with their table and two counts, which take one word, or two in older
/// versions. The second count is never 0.
std::size_t first_word_of(std::uintptr_t object) {
  return word(object, 2) != 0 && word(object, 2) < UINT16_MAX ? 3 : 2;
}

std::uintptr_t storage_of(std::uintptr_t tensor) { return word(tensor, first_word_of(tensor)); }

/// Where an AutogradMeta has the gradient, and after it the node; or 0. Before them lies a string, of one word or four.
std::uintptr_t gradient_place_of(std::uintptr_t tensor) {
  const std::uintptr_t meta = word(tensor, first_word_of(tensor) + 1);
  return meta == 0 ? 0 : meta + (word(meta, 1) == meta + 24 ? 40 : 16);
}

bool holds_its_python_object(std::uintptr_t object) {
  return (word(object, 1) & kHasPythonObject) != 0 && use_count_of(object) > 1;
}

/// Whichever of the two has no other user lives for the sake of its partner.
void visit_python_object(std::uintptr_t python, ReferenceVisitor visit) {
  visit({python, kind_of_object(python), reference_count_of(python) > 1 ? Link::back : Link::plain});
}

/// Older versions have a flag before the pointer, which is set while the Python object is held and does not hold.
void visit_wrapped(std::uintptr_t python, TorchClass wanted, ObjectKind kind, ReferenceVisitor visit) {
  const bool has_flag = !is_a(word(python, 2), wanted);
  const std::uintptr_t object = word(python, has_flag ? 3 : 2);
  if (!is_a(object, wanted)) return;
  for (std::size_t index = 6; kind == ObjectKind::tensor && python_tensor_word == 0 && index < 10; ++index) {
    if (word(object, index) >> 1U == python >> 1U) python_tensor_word = index;
  }
  if (has_flag && field<bool>(python, 16)) return;
  visit({object, kind, holds_its_python_object(object) && reference_count_of(python) == 1 ? Link::back : Link::plain});
}

void visit_from_tensor(std::uintptr_t tensor, ReferenceVisitor visit) {
  constexpr std::size_t kMostWordsToBase = 32;
  if (is_a(storage_of(tensor), TorchClass::storage)) visit({storage_of(tensor), ObjectKind::storage, Link::base});
  const std::uintptr_t python = python_tensor_word != 0 ? word(tensor, python_tensor_word) : 0;
  if (python != 0 && (python % 2 != 0 || holds_its_python_object(tensor)))
    visit_python_object(python - python % 2, visit);
  const std::uintptr_t gradient = gradient_place_of(tensor);
  if (gradient == 0) return;
  if (is_a(word(gradient, 0), TorchClass::tensor)) visit({word(gradient, 0), ObjectKind::tensor});
  if (is_a(word(gradient, 1), TorchClass::node)) visit({word(gradient, 1), ObjectKind::node});
  if (!is_a(word(tensor, first_word_of(tensor) + 1), TorchClass::view_meta)) return;
  for (std::size_t index = 2; index < kMostWordsToBase; ++index) {
    const std::uintptr_t base = word(gradient, index);
    if (is_a(base, TorchClass::tensor) && storage_of(base) == storage_of(tensor))
      return visit({base, ObjectKind::tensor, Link::base});
  }
}

void visit_from_storage(std::uintptr_t storage, ReferenceVisitor visit) {
  for (std::size_t index = 7; holds_its_python_object(storage) && index < 12; ++index) {
    const std::uintptr_t python = word(storage, index);
    if (is_python_object(python) && word(python, 2) == storage) return visit_python_object(python, visit);
  }
}

/// The elements of the std::vector that lies at the address, if one may.
AddressRange vector_at(std::uintptr_t place) {
  const AddressRange items{word(place, 0), word(place, 1)};
  const bool fits = may_be_pointer(items.begin) && may_be_pointer(items.end) && items.begin < items.end &&
                    items.end <= word(place, 2) &&
                    word(place, 2) - items.begin <= std::min(4 * items.size(), kMostVectorBytes);
  return fits ? items : AddressRange();
}

/// A SavedVariable starts with its tensor, and then an empty shared_ptr. Each kind of node has its own fields of those,
/// and gaps between them in which an old pointer may lie.
bool is_saved_variable(std::uintptr_t place) {
  return (word(place, 1) | word(place, 2)) == 0 && is_a(word(place, 0), TorchClass::tensor) &&
         may_be_saved(block_of_tensor(word(place, 0)));
}

void visit_saved_within(AddressRange fields, bool also_in_vectors, ReferenceVisitor visit) {
  for (std::uintptr_t at = fields.begin; at + 24 <= fields.end; at += 8) {
    if (is_saved_variable(at)) visit({word(at, 0), ObjectKind::tensor});
    const AddressRange items = also_in_vectors ? vector_at(at) : AddressRange();
    if (items.size() < 24) continue;
    faults([&] {
      if ((word(items.begin, 1) | word(items.begin, 2)) == 0) visit_saved_within(items, false, visit);
    });
  }
}

/// Before 2.13 a node was held by a shared_ptr. It then starts with a weak one to itself, and its block may start with
/// the counts of that.
bool is_shared_by_pointer(std::uintptr_t node) { return word(node, 1) == node; }

bool points_to(AddressRange fields, std::uintptr_t node) {
  for (std::uintptr_t at = fields.begin; at < fields.end; at += 8) {
    if (word(at, 0) == node) return true;
  }
  return false;
}

bool is_leaf_of(std::uintptr_t tensor, std::uintptr_t node) {
  const std::uintptr_t gradient = is_a(tensor, TorchClass::tensor) ? gradient_place_of(tensor) : 0;
  return gradient != 0 && points_to({gradient + 16, gradient + 32}, node);
}

void visit_from_node(std::uintptr_t node, ReferenceVisitor visit) {
  constexpr std::size_t kMostWordsToEdges = 16;
  constexpr std::size_t kLastWords = 4;
  const auto visit_if_python_node = [&](std::uintptr_t python) {
    if (is_python_object(python) && kind_of_object(python) == ObjectKind::python_node &&
        points_to({python, python + fixed_bytes_of(python)}, node))
      visit_python_object(python, visit);
  };
  std::size_t index = 4;
  while (index < kMostWordsToEdges && vector_at(node + 8 * index).size() == 0) ++index;
  const AddressRange edges = index < kMostWordsToEdges ? vector_at(node + 8 * index) : AddressRange();
  for (std::uintptr_t at = edges.begin; at < edges.end; at += is_shared_by_pointer(node) ? 24 : 16) {
    if (is_a(word(at, 0), TorchClass::node)) visit({word(at, 0), ObjectKind::node});
  }
  if (edges.size() != 0) visit_if_python_node(word(node, index + 3));
  const std::uintptr_t end = node + known_bytes_of(node, ObjectKind::node);
  visit_saved_within({node + 8 * kMostWordsToEdges, end}, true, visit);
  // A node without edges is a leaf's, and ends with that. One for a function in Python may end with its object.
  for (std::uintptr_t at = end - 8 * kLastWords; at < end; at += 8) {
    if (edges.size() != 0)
      visit_if_python_node(word(at, 0));
    else if (is_leaf_of(word(at, 0), node))
      return visit({word(at, 0), ObjectKind::tensor});
  }
}

void visit_from_python_node(std::uintptr_t python, ReferenceVisitor visit) {
  const AddressRange fields{python + 16, python + fixed_bytes_of(python)};
  const bool is_function = is_of_class_statement(python);
  if (is_function) visit_saved_within(fields, true, visit);
  for (std::uintptr_t at = fields.begin; at < fields.end; at += 8) {
    if (is_a(word(at, 0), TorchClass::node))
      visit({word(at, 0), ObjectKind::node, is_function && reference_count_of(python) == 1 ? Link::back : Link::plain});
  }
}

}  // namespace

std::uintptr_t block_of_storage(std::uintptr_t storage) { return word(storage, first_word_of(storage)); }

std::uintptr_t block_of_tensor(std::uintptr_t tensor) {
  return storage_of(tensor) == 0 ? 0 : block_of_storage(storage_of(tensor));
}

/// After the Python object come the rank, five sizes and strides, the offset, the number of elements and the dtype.
std::int64_t bytes_of_tensor(std::uintptr_t tensor) {
  constexpr std::array<std::uint8_t, 30> kItemBytes{1, 1, 2, 4, 8, 2, 4, 8, 4, 8, 16, 1, 1, 1, 4,
                                                    2, 1, 1, 1, 1, 1, 1, 2, 1, 1, 1,  1, 2, 4, 8};
  if (python_tensor_word == 0) return INT32_MAX;
  const std::size_t dtype = word(tensor, python_tensor_word + 14) & UINT16_MAX;
  return static_cast<std::int64_t>(word(tensor, python_tensor_word + 13) *
                                   (dtype < kItemBytes.size() ? kItemBytes[dtype] : 1U));
}

std::uint32_t use_count_of(std::uintptr_t object) { return static_cast<std::uint32_t>(word(object, 1)); }

std::size_t known_bytes_of(std::uintptr_t object, ObjectKind kind) {
  if (kind != ObjectKind::node) return kind == ObjectKind::tensor ? 8 * (first_word_of(object) + 4) : 0;
  const std::uintptr_t block = is_shared_by_pointer(object) && word(object, 2) == object - 16 ? object - 16 : object;
  return std::min(platform_usable_size(bytes_at(block)) - (object - block), 8 * kMostNodeWords);
}

void visit_torch_references(std::uintptr_t object, ObjectKind kind, ReferenceVisitor visit) {
  switch (kind) {
    case ObjectKind::python_tensor: return visit_wrapped(object, TorchClass::tensor, ObjectKind::tensor, visit);
    case ObjectKind::python_storage: return visit_wrapped(object, TorchClass::storage, ObjectKind::storage, visit);
    case ObjectKind::python_node: return visit_from_python_node(object, visit);
    case ObjectKind::tensor: return visit_from_tensor(object, visit);
    case ObjectKind::storage: return visit_from_storage(object, visit);
    case ObjectKind::node: return visit_from_node(object, visit);
    default: return;
  }
}

bool is_gradient_of(std::uintptr_t tensor, std::uintptr_t other) {
  return gradient_place_of(tensor) != 0 && word(gradient_place_of(tensor), 0) == other;
}

void forget_torch_classes() { classes_by_table.clear(); }

}  // namespace memprobe::guard
