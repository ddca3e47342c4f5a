#include "supervisor/heap/python/objects.h"

#include <fmt/format.h>

#include <algorithm>

namespace memprobe::heap {
namespace {

/// No container has more entries, and no object's fixed part more bytes.
constexpr std::uint64_t kMostEntries = std::uint64_t{1} << 31U;
constexpr std::uint64_t kMostFixedBytes = 1 << 20;
constexpr int kMostBases = 64;
constexpr std::size_t kMostTypeNameBytes = 200;
constexpr std::int32_t kImmortalCount = 1 << 30;

PythonLayout layout_at(const PythonPlace& place) {
  if (const auto layout = python_layout(static_cast<int>(place.minor_version), place.is_free_threaded != 0))
    return *layout;
  throw UnknownLayout(
      fmt::format("{}Python 3.{}", place.is_free_threaded != 0 ? "the free-threaded " : "", place.minor_version));
}

ObjectKind kind_of_built_in(std::string_view name) {
  using enum ObjectKind;
  static const std::unordered_map<std::string_view, ObjectKind> kKinds{
      {"int", atom},
      {"float", atom},
      {"NoneType", atom},
      {"str", string},
      {"bytes", bytes},
      {"code", code},
      {"bytearray", bytearray},
      {"dict", dict},
      {"list", list},
      {"tuple", tuple},
      {"set", set},
      {"frozenset", set},
      {"collections.deque", deque},
      {"functools._lru_cache_wrapper", lru_cache},
      {"cell", cell},
      {"weakref", weakref},
      {"weakproxy", weakref},
      {"weakcallableproxy", weakref},
      {"weakref.ReferenceType", weakref},
      {"weakref.ProxyType", weakref},
      {"weakref.CallableProxyType", weakref},
      {"function", function},
      {"method", method},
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
  };
  if (const auto known = kKinds.find(name); known != kKinds.end()) return known->second;
  // Each kind of node has a small type of its own.
  constexpr std::array kOfNodes{"Backward", "AccumulateGrad", "CopySlices", "CppFunction"};
  return std::ranges::any_of(kOfNodes, [&](const char* part) { return name.find(part) != name.npos; }) ? python_node
                                                                                                       : none;
}

}  // namespace

PythonObjects::PythonObjects(CachedMemory& cached, const PythonPlace& where)
    : PythonFields(cached, layout), memory(cached), place(where), layout(layout_at(where)) {
  if (kind_of(place.modules) != ObjectKind::dict && memory.is_readable({place.modules, 1}))
    throw UnknownLayout(fmt::format("this build of Python 3.{}", place.minor_version));
}

/// A freed object has a count of 0, or in its place a pointer to the next free one.
std::int32_t PythonObjects::reference_count_of(Address object) const {
  if (layout.is_free_threaded()) {
    const std::int64_t shared = field<std::int64_t>(object, layout.ob_ref_shared) >> 2;  // two bits are flags
    // A table of pointers is no object. Deferred counting adds far more than any address, and a mutex has two bits.
    constexpr std::int64_t kLeastDeferred = std::int64_t{1} << 48U;
    if ((shared > INT32_MAX && shared < kLeastDeferred) || field<std::uint8_t>(object, layout.ob_gc_bits - 1) > 3)
      return 0;
    const std::int64_t count = shared + field<std::uint32_t>(object, layout.ob_refcnt);
    return static_cast<std::int32_t>(std::clamp<std::int64_t>(count, 0, kImmortalCount));
  }
  constexpr std::uint64_t kFlagBits = std::uint64_t{UINT16_MAX} << 48U;
  const std::uint64_t count = field(object, layout.ob_refcnt) & ~(layout.minor_version >= 14 ? kFlagBits : 0);
  return count > UINT32_MAX ? 0 : static_cast<std::int32_t>(std::min<std::uint64_t>(count, kImmortalCount));
}

/// A Python that is linked at a low address, as Debian's is, has types whose addresses pass for a count of references.
/// A table of those, such as a module's state, would then pass for an object of any length.
ObjectKind PythonObjects::kind_of(Address address) {
  if (!may_be_pointer(address) || reference_count_of(address) == 0) return ObjectKind::none;
  const ObjectKind kind = type_of(address).kind;
  const Address count = layout.is_free_threaded() ? 0 : field(address, layout.ob_refcnt);
  const bool is_table = kind != ObjectKind::none && may_be_pointer(count) && type_at(count).kind != ObjectKind::none;
  return is_table ? ObjectKind::none : kind;
}

const PythonType& PythonObjects::type_at(Address address) {
  static constexpr PythonType kNoType;
  if (!may_be_pointer(address)) return kNoType;
  auto& [known_address, known] = recent_types_[address / 16 % recent_types_.size()];
  if (known_address == address) return *known;
  auto found = types_.find(address);
  if (found == types_.end()) {
    const PythonType type = read_type(address);
    if (type.kind == ObjectKind::none) return kNoType;
    found = types_.emplace(address, type).first;
  }
  known_address = address;
  return *(known = &found->second);
}

/// A class of the program's may have any name, and is never taken for a built-in one.
ObjectKind PythonObjects::kind_by_name(Address type) {
  const std::string name = memory.text_at(field(type, layout.tp_name), kMostTypeNameBytes);
  if ((field(type, layout.tp_flags) & PythonType::kIsHeapType) == 0 || name.find('.') != std::string::npos)
    return kind_of_built_in(name);
  if (name == "Optimizer") return ObjectKind::optimizer;
  if (name == "DataLoader" || name == "_MultiProcessingDataLoaderIter") return ObjectKind::data_loader;
  return name == "Module" ? ObjectKind::nn_module : ObjectKind::none;
}

/// `tp_base` leads only to the first of several bases. This reads no type, as it runs while one is being read.
bool PythonObjects::is_module_by_mixin(Address type) {
  const Address order = field(type, layout.tp_mro);
  const std::uint64_t count = may_be_pointer(order) ? std::min<std::uint64_t>(length_of(order), kMostBases) : 0;
  for (std::uint64_t i = 1; i < count; ++i) {
    if (kind_by_name(field(order + 8 * i, layout.tuple_items)) == ObjectKind::nn_module) return true;
  }
  return false;
}

/// The type of a type is a metatype, and going on from that leads to `type`, which is its own.
PythonType PythonObjects::read_type(Address address) {
  constexpr int kMostMetatypes = 8;
  if (reference_count_of(address) == 0) return {};
  Address meta = address;
  for (int count = 0; count == 0 || field(meta, layout.ob_type) != meta; ++count) {
    meta = field(meta, layout.ob_type);
    if (count == kMostMetatypes || !may_be_pointer(meta) ||
        (field(meta, layout.tp_flags) & PythonType::kIsMetatype) == 0)
      return {};
  }
  const std::uint64_t fixed_bytes = field(address, layout.tp_basicsize);
  const std::uint64_t item_bytes = field(address, layout.tp_itemsize);
  if (std::cmp_less(fixed_bytes, layout.header_bytes()) || std::max(fixed_bytes, item_bytes) > kMostFixedBytes)
    return {};
  PythonType type{.kind = ObjectKind::other,
                  .flags = field(address, layout.tp_flags),
                  .fixed_bytes = static_cast<std::uint32_t>(fixed_bytes),
                  .item_bytes = static_cast<std::uint32_t>(item_bytes),
                  .dict_offset = field<std::int64_t>(address, layout.tp_dictoffset),
                  .weak_list_offset = field<std::int64_t>(address, layout.tp_weaklistoffset)};
  type.is_of_class_statement =
      type.has(PythonType::kIsHeapType) &&
      memory.text_at(field(address, layout.tp_name), kMostTypeNameBytes).find('.') == std::string::npos;
  Address base = address;
  for (int count = 0; count < kMostBases && may_be_pointer(base); ++count, base = field(base, layout.tp_base)) {
    const ObjectKind kind = kind_by_name(base);
    if (kind == ObjectKind::none) continue;
    type.built_in_bytes = static_cast<std::uint32_t>(std::min(field(base, layout.tp_basicsize), fixed_bytes));
    // A subclass of int or str may have attributes.
    type.kind = is_leaf(kind) && type.is_of_class_statement ? ObjectKind::other : kind;
    if (kind != ObjectKind::optimizer && kind != ObjectKind::nn_module && kind != ObjectKind::data_loader) return type;
    type.built_in_bytes = 0;
  }
  if (type.kind == ObjectKind::other && type.is_of_class_statement && is_module_by_mixin(address))
    type.kind = ObjectKind::nn_module;
  return type;
}

std::string PythonObjects::type_name_of(Address object) {
  const std::string name = memory.text_at(field(field(object, layout.ob_type), layout.tp_name), kMostTypeNameBytes);
  return name.substr(name.rfind('.') + 1);
}

Extent PythonObjects::extent_of(Address object) {
  constexpr std::uint64_t kTwoWords = 16;
  const PythonType& type = type_of(object);
  const bool has_links = type.has(PythonType::kHasCollector) && !layout.is_free_threaded();
  const bool has_dict_before = type.has(PythonType::kHasManagedDict) && layout.managed_dict_before != kNone;
  const std::uint64_t before = (has_links ? kTwoWords : 0) + (has_dict_before ? kTwoWords : 0);
  std::uint64_t bytes = type.fixed_bytes;
  if (type.kind == ObjectKind::string) {
    const StringData data = string_data(object);
    bytes = static_cast<unsigned>(layout.str_ascii_data) + std::min(data.length, kMostEntries) * data.width;
  } else if (type.kind == ObjectKind::bytes || type.kind == ObjectKind::tuple || type.kind == ObjectKind::code) {
    bytes += std::min(length_of(object), kMostEntries) * type.item_bytes;
  }
  return {object - before, before + bytes};
}

std::string PythonObjects::text_of(Address string, std::size_t most_bytes) {
  if (kind_of(string) != ObjectKind::string) return "";
  constexpr std::size_t kMostBytesPerCharacter = 4;
  const std::size_t length = std::min(length_of(string), most_bytes);
  std::string text(std::min(kMostBytesPerCharacter * length, most_bytes) + kMostBytesPerCharacter + 1, 0);
  text.resize(copy_as_utf8(string_data(string), text));
  return text;
}

/// Its first digit follows its size.
std::optional<std::uint32_t> PythonObjects::small_number_of(Address number) {
  if (kind_of(number) != ObjectKind::atom || !matches_any("int bool", std::string(type_name_of(number))))
    return std::nullopt;
  const bool is_zero = layout.minor_version < 12 && length_of(number) == 0;
  return is_zero ? 0 : field<std::uint32_t>(number, layout.ob_size + 8);
}

std::string PythonObjects::bytes_of(Address bytes) {
  constexpr std::uint64_t kMostBytes = 16 << 20;
  const Extent data{bytes + static_cast<unsigned>(layout.bytes_data), length_of(bytes)};
  if (kind_of(bytes) != ObjectKind::bytes || data.size > kMostBytes || !memory.is_readable(data)) return "";
  std::string copy(data.size, 0);
  memory.copy(data.begin, std::as_writable_bytes(std::span(copy)));
  return copy;
}

Extent PythonObjects::items_of(Address sequence) {
  const ObjectKind kind = kind_of(sequence);
  const std::uint64_t count = length_of(sequence);
  if ((kind != ObjectKind::list && kind != ObjectKind::tuple) || count > kMostEntries) return {};
  const Extent items{kind == ObjectKind::list ? field(sequence, layout.list_items)
                                              : sequence + static_cast<unsigned>(layout.tuple_items),
                     8 * count};
  return may_be_pointer(items.begin) && memory.is_readable(items) ? items : Extent();
}

std::vector<Address> PythonObjects::copy_items_of(Address sequence) {
  constexpr std::uint64_t kMostCopiedItems = 1 << 20;
  const Extent items = items_of(sequence);
  std::vector<Address> copy(std::min(items.size / 8, kMostCopiedItems));
  memory.copy(items.begin, std::as_writable_bytes(std::span(copy)));
  return copy;
}

/// The entries follow a table of indexes. From 3.11 on, those whose keys are all strings have no hash.
PythonObjects::Entries PythonObjects::entries_in(Address keys) {
  constexpr unsigned kMostIndexBits = 40;
  if (!may_be_pointer(keys)) return {};
  std::uint64_t index_bytes = 0;
  bool has_hashes = true;
  if (layout.dk_size != kNone) {
    const std::uint64_t indexes = std::min(field(keys, layout.dk_size), kMostEntries);
    index_bytes = indexes * (indexes <= UINT8_MAX ? 1 : (indexes <= UINT16_MAX ? 2 : 4));
  } else {
    index_bytes =
        std::uint64_t{1} << std::min<unsigned>(field<std::uint8_t>(keys, layout.dk_log2_index_bytes), kMostIndexBits);
    has_hashes = field<std::uint8_t>(keys, layout.dk_kind) == 0;
  }
  const std::uint64_t count = field(keys, layout.dk_nentries);
  const Entries entries{keys + static_cast<unsigned>(layout.dk_indices) + index_bytes, count,
                        count + std::min(field(keys, layout.dk_usable), index_bytes), has_hashes ? 24 : 16,
                        has_hashes ? 8 : 0};
  const bool fits = entries.count <= index_bytes &&
                    memory.is_readable({entries.first, entries.count * static_cast<std::uint64_t>(entries.stride)});
  return fits ? entries : Entries();
}

Address PythonObjects::split_value(Address values, std::uint64_t position) const {
  if (layout.dv_capacity != kNone && position >= field<std::uint8_t>(values, layout.dv_capacity)) return 0;
  return field(values + 8 * position, layout.dv_values);
}

Extent PythonObjects::visit_split_entries(Address keys, Address values, const EntryVisitor& visit) {
  const Entries entries = entries_in(keys);
  Address entry = entries.first;
  for (std::uint64_t position = 0; position < entries.count;
       ++position, entry += static_cast<Address>(entries.stride)) {
    if (const Address value = split_value(values, position)) visit(field(entry, entries.key_offset), value);
  }
  return {values, 8 * (entries.room + 1)};
}

Extent PythonObjects::visit_entries(Address dict, const EntryVisitor& visit) {
  const Address keys = field(dict, layout.ma_keys);
  if (const Address values = field(dict, layout.ma_values)) return visit_split_entries(keys, values, visit);
  const Entries entries = entries_in(keys);
  Address entry = entries.first;
  for (std::uint64_t position = 0; position < entries.count;
       ++position, entry += static_cast<Address>(entries.stride)) {
    if (const Address value = field(entry, entries.key_offset + 8)) visit(field(entry, entries.key_offset), value);
  }
  return entries.count == 0
             ? Extent()
             : Extent{keys, entries.first - keys + entries.room * static_cast<std::uint64_t>(entries.stride)};
}

std::vector<std::pair<Address, Address>> PythonObjects::copy_entries_of(Address dict) {
  std::vector<std::pair<Address, Address>> entries;
  with_stable_table(dict, layout.ma_keys, [&] {
    entries.clear();
    visit_entries(dict, [&](Address key, Address value) { entries.emplace_back(key, value); });
    return false;
  });
  return entries;
}

Address PythonObjects::entry_named(Address dict, std::string_view name) {
  Address value = 0;
  if (kind_of(dict) == ObjectKind::dict)
    with_stable_table(dict, layout.ma_keys, [&] { return (value = search_table_of(dict, name)) != 0; });
  return value;
}

Address PythonObjects::search_table_of(Address dict, std::string_view name) {
  const Entries entries = entries_in(field(dict, layout.ma_keys));
  const Address values = field(dict, layout.ma_values);
  Address entry = entries.first;
  for (std::uint64_t position = 0; position < entries.count;
       ++position, entry += static_cast<Address>(entries.stride)) {
    const Address key = field(entry, entries.key_offset);
    if (may_be_pointer(key) && length_of(key) <= name.size() && text_of(key) == name)
      return values != 0 ? split_value(values, position) : field(entry, entries.key_offset + 8);
  }
  return 0;
}

Address PythonObjects::globals_of(std::string_view module) {
  const Address found = entry_named(place.modules, module);
  return kind_of(found) == ObjectKind::module ? globals_of_module(found) : 0;
}

}  // namespace memprobe::heap
