#include "in_process/program/holders/python_objects.h"

#include <utility>

#include "in_process/guard/address_table.h"
#include "in_process/guard/signals.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/python_frames.h"

namespace memprobe::guard {
namespace {

/// Offsets in bytes, which extensions are compiled against and which have not changed since 3.8.
enum ObjectField : std::int16_t {
  ob_type = 8,
  tp_name = 24,
  tp_basicsize = 32,
  tp_flags = 168,
  tp_traverse = 184,
  tp_iter = 216,
  tp_iternext = 224,
  tp_members = 240,
  tp_base = 256,
  tp_is_gc = 328,
};

constexpr std::uintptr_t kHasManagedDict = 1U << 4U;
constexpr std::uintptr_t kIsHeapType = 1U << 9U;
constexpr std::uintptr_t kHasCollector = 1U << 14U;
constexpr std::uintptr_t kIsMetatype = 1U << 31U;

/// Two links lie before each object that the collector tracks, with flags in their low bits. It has three lists, whose
/// heads lie side by side.
constexpr std::uintptr_t kLinksBytes = 16;
constexpr std::uintptr_t kGenerations = 3;
constexpr std::uintptr_t kGenerationBytes = 24;

constinit std::uintptr_t youngest_generation = 0;
constinit int count_before_pause = 0;
constinit AddressTable<ObjectKind> kinds_by_type;

std::uintptr_t linked(std::uintptr_t links, std::ptrdiff_t offset) { return field(links, offset) & ~std::uintptr_t{3}; }

/// Of new objects. It follows the head of their list, and the threshold at which they are collected.
int& young_count() { return *reinterpret_cast<int*>(bytes_at(youngest_generation + kLinksBytes + sizeof(int))); }

std::uintptr_t flags_of(std::uintptr_t object) { return field(field(object, ob_type), tp_flags); }

bool is_collected(std::uintptr_t object) {
  const auto is_gc = field<int (*)(std::uintptr_t)>(field(object, ob_type), tp_is_gc);
  return (flags_of(object) & kHasCollector) != 0 && (is_gc == nullptr || is_gc(object) != 0);
}

ObjectKind kind_by_name(std::uintptr_t named) {
  using enum ObjectKind;
  static constexpr auto kKinds = std::to_array<std::pair<std::string_view, ObjectKind>>({
      {"str", atom},
      {"bytes", atom},
      {"int", atom},
      {"float", atom},
      {"code", atom},
      {"NoneType", atom},
      {"dict", dict},
      {"list", sequence},
      {"tuple", sequence},
      {"set", collection},
      {"frozenset", collection},
      {"collections.deque", collection},
      {"cell", cell},
      {"function", function},
      {"module", module},
      {"type", type},
      {"BaseException", exception},
      {"traceback", traceback},
      {"frame", frame},
      {"generator", generator},
      {"coroutine", generator},
      {"async_generator", generator},
      {"numpy.ndarray", array},
      {"torch._C._TensorBase", python_tensor},
      {"torch._C.TensorBase", python_tensor},
      {"torch._C.StorageBase", python_storage},
      {"torch._C._FunctionBase", python_node},
  });
  const std::string_view name = field<const char*>(named, tp_name);
  if (name == "Optimizer") return optimizer;
  if ((field(named, tp_flags) & kIsHeapType) != 0 && name.find('.') == std::string_view::npos) return none;
  // Each kind of node has a small type of its own.
  if (has_any(name, {"Backward", "AccumulateGrad", "CopySlices", "CppFunction"})) return python_node;
  const auto* known = std::ranges::find(kKinds, name, &decltype(kKinds)::value_type::first);
  return known != kKinds.end() ? known->second : none;
}

ObjectKind kind_of_type(std::uintptr_t type) {
  for (std::uintptr_t base = type; base != 0; base = field(base, tp_base)) {
    const ObjectKind kind = kind_by_name(base);
    if (kind != ObjectKind::none && (kind != ObjectKind::atom || base == type)) return kind;
  }
  return ObjectKind::other;
}

int visit_referent(std::uintptr_t object, ReferenceVisitor visit) {
  if (object != 0) visit({object, kind_of_object(object)});
  return 0;
}

}  // namespace

bool learn_python_objects() {
  ObjectApi& api = object_api;
  std::uintptr_t (*new_list)(std::ptrdiff_t) = nullptr;
  const bool resolved = resolve(api.modules, "PyImport_GetModuleDict") && resolve(api.next_entry, "PyDict_Next") &&
                        resolve(api.dict_place, "_PyObject_GetDictPtr") && resolve(api.build, "Py_BuildValue") &&
                        resolve(api.number_in, "PyLong_AsLongLongAndOverflow") && resolve(new_list, "PyList_New");
  dlerror();
  const std::uintptr_t newest = resolved && has_usual_python_objects() ? new_list(0) : 0;
  if (newest == 0) return false;
  youngest_generation = linked(newest - kLinksBytes, 0);
  bool proven = true;
  const bool faulted = faults([&] {
    for (std::uintptr_t age = 0; age < kGenerations; ++age) {
      const std::uintptr_t head = youngest_generation + age * kGenerationBytes;
      proven = proven && linked(linked(head, 0), 8) == head;
    }
  });
  return proven && !faulted;
}

void forget_python_types() { kinds_by_type.clear(); }

void pause_collector() { count_before_pause = std::exchange(young_count(), INT32_MIN / 2); }

/// Another thread may have collected meanwhile.
void resume_collector() {
  if (young_count() < 0) young_count() = count_before_pause;
}

bool is_python_object(std::uintptr_t address) {
  bool is_object = false;
  if (may_be_pointer(address)) {
    faults([&] {
      const std::uintptr_t type = field(address, ob_type);
      is_object = may_be_pointer(type) && may_be_pointer(field(type, ob_type)) && (flags_of(type) & kIsMetatype) != 0 &&
                  (flags_of(field(type, ob_type)) & kIsMetatype) != 0 && reference_count_of(address) != 0;
    });
  }
  return is_object;
}

ObjectKind kind_of_object(std::uintptr_t object) {
  const std::uintptr_t type = field(object, ob_type);
  if (const ObjectKind* known = kinds_by_type.find(type)) return *known;
  const ObjectKind kind = kind_of_type(type);
  kinds_by_type.insert(type, kind);
  return kind;
}

std::string_view type_name_of(std::uintptr_t object) {
  std::string_view name = field<const char*>(field(object, ob_type), tp_name);
  name.remove_prefix(name.rfind('.') + 1);
  return name;
}

bool is_of_class_statement(std::uintptr_t object) {
  return (flags_of(object) & kIsHeapType) != 0 &&
         type_name_of(object) == field<const char*>(field(object, ob_type), tp_name);
}

/// A class without `__next__` has a function there that raises, and no `__iter__` either as a rule.
bool is_iterator(std::uintptr_t object) {
  return field(field(object, ob_type), tp_iter) != 0 && field(field(object, ob_type), tp_iternext) != 0;
}

bool is_tracked(std::uintptr_t object) { return linked(object - kLinksBytes, 0) != 0; }

std::uint32_t reference_count_of(std::uintptr_t object) {
  return std::min(field<std::uint32_t>(object, 0), std::uint32_t{INT32_MAX});  // an immortal one has more
}

AddressRange extent_of(std::uintptr_t object) {
  const std::uintptr_t flags = flags_of(object);
  const std::uintptr_t before =
      (flags & kHasCollector) == 0 ? 0 : kLinksBytes << ((flags & kHasManagedDict) != 0 ? 1U : 0U);
  return {object - before, object + fixed_bytes_of(object) + ascii_in(object).size()};
}

std::size_t fixed_bytes_of(std::uintptr_t object) { return field(field(object, ob_type), tp_basicsize); }

void visit_python_references(std::uintptr_t object, ObjectKind kind, ReferenceVisitor visit) {
  using Traverse = int (*)(std::uintptr_t, decltype(&visit_referent), ReferenceVisitor);
  if (is_collected(object)) field<Traverse>(field(object, ob_type), tp_traverse)(object, visit_referent, visit);
  if (kind != ObjectKind::array) return;
  const ArrayData array = data_of_array(object);
  if (array.base != 0) return visit({array.base, kind_of_object(array.base), Link::base});
  for (std::int64_t at = 0; array.holds_objects && at < array.bytes; at += 8)
    visit_referent(field(array.data, at), visit);
}

void visit_tracked_objects(ReferenceVisitor visit) {
  for (std::uintptr_t age = kGenerations; age-- > 0;) {
    const std::uintptr_t head = youngest_generation + age * kGenerationBytes;
    for (std::uintptr_t links = linked(head, 0); links != head; links = linked(links, 0))
      visit_referent(links + kLinksBytes, visit);
  }
}

std::string_view member_holding(std::uintptr_t object, std::uintptr_t value) {
  struct Member {
    const char* name;
    int type;
    std::ptrdiff_t offset;
    int flags;
    const char* doc;
  };
  constexpr std::array kTypesOfObjects{6, 16};
  for (std::uintptr_t type = field(object, ob_type); type != 0; type = field(type, tp_base)) {
    for (const auto* member = reinterpret_cast<const Member*>(bytes_at(field(type, tp_members)));
         member != nullptr && member->name != nullptr; ++member) {
      if (std::ranges::count(kTypesOfObjects, member->type) != 0 && field(object, member->offset) == value)
        return member->name;
    }
  }
  return {};
}

std::uintptr_t key_holding(std::uintptr_t dict, std::uintptr_t value) {
  std::uintptr_t key = 0;
  std::uintptr_t held = 0;
  for (std::ptrdiff_t position = 0; object_api.next_entry(dict, &position, &key, &held) != 0;) {
    if (held == value) return key;
  }
  return 0;
}

/// As NumPy's headers lay it out. In NumPy 2 a dtype has flags where the size of an item was, and that follows.
ArrayData data_of_array(std::uintptr_t array) {
  const std::uintptr_t dtype = field(array, 56);
  const bool holds_objects = field<char>(dtype, 24) == 'O';
  std::int64_t bytes = holds_objects ? 8 : field<int>(dtype, 32);
  if (field<char>(dtype, 27) == 0 && !holds_objects && field<std::uint64_t>(dtype, 40) >> 20U == 0)
    bytes = std::max(bytes, field<std::int64_t>(dtype, 40));
  for (std::ptrdiff_t axis = 0; axis < field<int>(array, 24); ++axis)
    bytes *= field<std::int64_t>(field(array, 32), 8 * axis);
  return {field(array, 16), field(array, 48), bytes, holds_objects};
}

}  // namespace memprobe::guard
