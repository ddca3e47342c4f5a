#include "supervisor/heap/python/references.h"

#include <algorithm>

#include "supervisor/heap/python/frames.h"

namespace memprobe::heap {
namespace {

/// As NumPy's headers have them, after the object's header.
enum ArrayField : std::uint8_t {
  array_data = 0,
  array_rank = 8,
  array_shape = 16,
  array_strides = 24,
  array_base = 32,
  array_dtype = 40
};
/// NumPy 2 has flags where the size of an item was, and that follows.
enum DtypeField : std::uint8_t { dtype_kind = 8, old_dtype_flags = 11, old_dtype_bytes = 16, dtype_bytes = 24 };
constexpr int kMostArrayRank = 64;

/// After its size, a deque has its first and last block, and the position in the first. A block has links around
/// its items.
enum DequeField : std::uint8_t { deque_first_block = 8, deque_first_index = 24, deque_most_items = 48 };
constexpr std::uint64_t kDequeBlockItems = 64;

/// As `_functoolsmodule.c` has them, after the object's header.
enum CacheField : std::uint8_t { cache_entry_key = 24, cache_dict = 56, cache_most_entries = 80 };

constexpr std::uint64_t kLinkFlags = 7;
constexpr std::uint64_t kMostScannedBytes = 4096;
/// A container of this many entries is read again if it moved its table meanwhile.
constexpr std::uint64_t kLeastRereadEntries = 32;

std::uint64_t item_bytes_of(const PythonObjects& python, Address dtype) {
  const int start = python.layout.header_bytes();
  if (python.field<char>(dtype, start + dtype_kind) == 'O') return 8;
  const std::uint64_t older = python.field<std::uint32_t>(dtype, start + old_dtype_bytes);
  const std::uint64_t newer = python.field(dtype, start + dtype_bytes);
  return python.field<char>(dtype, start + old_dtype_flags) == 0 && !may_be_pointer(newer) ? std::max(older, newer)
                                                                                           : older;
}

class ReferenceReader {
 public:
  ReferenceReader(PythonObjects& python, Address object, const Visitor& visit)
      : python_(python), layout_(python.layout), object_(object), type_(python.type_of(object)), visit_(visit) {}

  void read(ObjectKind kind) {
    using enum ObjectKind;
    std::uint64_t from = type_.built_in_bytes;
    std::uint64_t to = type_.fixed_bytes;
    switch (kind) {
      case dict: with_stable_table(kind, layout_.ma_keys, &ReferenceReader::read_dict); break;
      case list: with_stable_table(kind, layout_.list_items, &ReferenceReader::read_list); break;
      case set: with_stable_table(kind, layout_.set_table, &ReferenceReader::read_set); break;
      case tuple: read_items(python_.items_of(object_)), to = 0; break;
      case deque: read_deque(); break;
      case array: read_array(); break;
      case bytearray: visit_.owns({{field(layout_.bytearray_data), python_.length_of(object_)}}); break;
      case weakref: refer(field(layout_.wr_callback)); break;
      case frame: return read_frame_object();
      case type: return read_type();
      case generator:
        read_generator(), from = 0, to = layout_.frames_are_objects() ? to : unsigned(layout_.gi_iframe);
        break;
      case other: to += type_.item_bytes == 8 ? 8 * std::min(python_.length_of(object_), kMostScannedBytes) : 0; break;
      default: from = 0; break;
    }
    read_fields(kind, std::max(from, std::uint64_t{unsigned(layout_.header_bytes())}), std::min(to, kMostScannedBytes));
    read_attributes(kind);
    if (type_.has(PythonType::kIsHeapType)) refer(field(layout_.ob_type));
  }

 private:
  [[nodiscard]] std::uint64_t field(std::int64_t offset) const { return python_.field(object_, offset); }

  /// Says whether it is an object.
  bool refer(Address target, Label label = {}, Link link = Link::plain) {
    const ObjectKind kind = python_.kind_of(target);
    if (kind != ObjectKind::none) visit_.refers({target, kind, link, label});
    return kind != ObjectKind::none;
  }

  /// What is read a second time is not counted again.
  void with_stable_table(ObjectKind kind, int table_field, void (ReferenceReader::*read_table)()) {
    const bool is_small = entries_of(python_, object_, kind) < kLeastRereadEntries;
    python_.with_stable_table(object_, table_field, [&] {
      (this->*read_table)();
      item_link_ = Link::borrowed;
      return is_small;
    });
  }

  void read_dict() {
    const Address values = field(layout_.ma_values);
    visit_.owns({python_.visit_entries(object_, [&](Address key, Address value) {
      refer(value, {Label::key, key}, item_link_);
      if (values == 0) refer(key, {Label::is_key}, item_link_);
    })});
  }

  void read_items(Extent items) {
    for (std::uint64_t i = 0; i < items.size / 8; ++i)
      refer(python_.field(items.begin + 8 * i, 0), {Label::index, i}, item_link_);
  }

  void read_list() {
    const Extent items = python_.items_of(object_);
    const std::uint64_t room_bytes = 8 * field(layout_.list_items + 8);
    visit_.owns({{items.begin, std::clamp(room_bytes, items.size, 2 * items.size + 64) * (items.size != 0 ? 1 : 0)}});
    read_items(items);
  }

  /// Each entry is a key and its hash.
  void read_set() {
    constexpr std::uint64_t kEntryBytes = 16;
    const Extent table{field(layout_.set_table), ((field(layout_.set_mask) & UINT32_MAX) + 1) * kEntryBytes};
    if (!may_be_pointer(table.begin) || !python_.memory.is_readable(table)) return;
    if (!Extent{object_, type_.fixed_bytes}.holds(table.begin)) visit_.owns({table});
    for (Address entry = table.begin; entry < table.end(); entry += kEntryBytes)
      refer(python_.field(entry, 0), {Label::any_item}, item_link_);
  }

  /// Each block must lead back to the one before, so that stale links make no loop.
  void read_deque() {
    const Address first = field(layout_.ob_size + deque_first_block);
    std::uint64_t index = field(layout_.ob_size + deque_first_index);
    std::uint64_t left = python_.length_of(object_);
    for (Address block = first; left != 0 && index < kDequeBlockItems && may_be_pointer(block); index = 0) {
      visit_.owns({{block, 8 * (kDequeBlockItems + 2)}});
      for (; index < kDequeBlockItems && left != 0; ++index, --left)
        refer(python_.field(block + 8 * (index + 1), 0), {Label::any_item});
      const Address next = python_.field(block + 8 * (kDequeBlockItems + 1), 0);
      block = left != 0 && next != first && python_.field(next, 0) == block ? next : 0;
    }
  }

  void read_array() {
    const int start = layout_.header_bytes();
    const Address dtype = field(start + array_dtype);
    const bool holds_objects = python_.field<char>(dtype, start + dtype_kind) == 'O';
    std::uint64_t bytes = item_bytes_of(python_, dtype);
    const Address shape = field(start + array_shape);
    Extent span{field(start + array_data), bytes};
    for (int axis = std::min(python_.field<int>(object_, start + array_rank), kMostArrayRank); axis > 0; --axis) {
      const std::uint64_t length = python_.field(shape, 8 * (axis - 1));
      const std::uint64_t reach = (length - 1) * python_.field(field(start + array_strides), 8 * (axis - 1));
      const bool runs_backwards = reach > INT64_MAX;
      span = {span.begin + (runs_backwards ? reach : 0), span.size + (runs_backwards ? -reach : reach)};
      bytes *= length;
    }
    const Extent data{field(start + array_data), bytes};
    visit_.owns({data, Owned::data});
    // Any other base says itself how much it has.
    if (const ObjectKind base = python_.kind_of(field(start + array_base));
        bytes != 0 && (base == ObjectKind::none || base == ObjectKind::other))
      visit_.owns({span, Owned::array});
    visit_.owns({{shape}, Owned::pointee});
    if (refer(field(start + array_base), {}, Link::base) || !holds_objects || !python_.memory.is_readable(data)) return;
    for (Address item = data.begin; item < data.end(); item += 8) refer(python_.field(item, 0), {Label::any_item});
  }

  void read_type() {
    refer(field(layout_.tp_dict), {Label::attributes});
    for (const int offset : {layout_.tp_mro, layout_.tp_base}) refer(field(offset));
  }

  void read_resting_frame(Address frame) {
    for (FrameVariable& variable : variables_of(python_, frame)) {
      variable.value.label = {Label::local, variable.name};
      visit_.refers(variable.value);
    }
    for (const Reference& value : stack_of_resting_frame(python_, frame)) visit_.refers(value);
    const Address locals = python_.field(frame, layout_.f_locals);
    if (locals != python_.field(frame, layout_.f_globals)) refer(locals, {Label::attributes});
    if (layout_.f_function != kNone) refer(python_.field(frame, layout_.f_function));
  }

  /// While a thread or a generator owns the frame, its variables are theirs.
  void read_frame_object() {
    constexpr char kOwnedByFrameObject = 2;
    refer(field(layout_.fo_back));
    if (layout_.frames_are_objects()) return read_resting_frame(object_);
    const Address frame = field(layout_.fo_frame);
    if (python_.field<char>(frame, layout_.f_owner) == kOwnedByFrameObject) read_resting_frame(frame);
  }

  void read_generator() {
    if (!layout_.frames_are_objects() &&
        python_.field<std::int8_t>(object_, layout_.gi_frame_state) < layout_.frame_executing)
      read_resting_frame(object_ + static_cast<unsigned>(layout_.gi_iframe));
  }

  void read_fields(ObjectKind kind, std::uint64_t from, std::uint64_t to) {
    for (auto offset = static_cast<std::int64_t>(from + 7) / 8 * 8; std::cmp_less_equal(offset + 8, to); offset += 8) {
      const std::uint64_t word = field(offset);
      if (!may_be_pointer(word) || offset == type_.weak_list_offset || offset == type_.dict_offset) continue;
      const bool is_globals =
          kind == ObjectKind::module ||
          (kind == ObjectKind::function && (offset == layout_.func_globals || offset == layout_.func_builtins));
      if (!refer(word, {Label::offset, static_cast<std::uint64_t>(offset)}, is_globals ? Link::globals : Link::plain))
        visit_.owns({{word}, Owned::pointee});
    }
  }

  void read_attributes(ObjectKind kind) {
    if (type_.has(PythonType::kHasManagedDict) && layout_.managed_dict_before != kNone) return read_managed_dict();
    // A negative offset counts from the end of the items.
    const std::uint64_t end =
        (type_.fixed_bytes + (python_.length_of(object_) & INT32_MAX) * type_.item_bytes + 7) / 8 * 8;
    if (type_.dict_offset != 0)
      refer(python_.field(object_ + (type_.dict_offset < 0 ? end : 0), type_.dict_offset), {Label::attributes},
            kind == ObjectKind::module ? Link::globals : Link::plain);
  }

  /// Until the dict is asked for, the values lie in an array. 3.11 points to that from the word before the dict's, 3.12
  /// from the dict's word with one byte less, and later versions keep it in the object.
  void read_managed_dict() {
    const Address dict = field(-layout_.managed_dict_before);
    if (refer(dict, {Label::attributes})) return;
    Address values = layout_.minor_version == 11 ? field(-layout_.managed_dict_before - 8) : dict + 1;
    if (layout_.dv_valid != kNone) {
      values = object_ + type_.fixed_bytes;
      if (!type_.has(PythonType::kHasInlineValues) || python_.field<char>(values, layout_.dv_valid) == 0) return;
    }
    if (!may_be_pointer(values)) return;
    const Address keys = python_.field(field(layout_.ob_type), layout_.ht_cached_keys);
    visit_.owns({python_.visit_split_entries(keys, values, [&](Address name, Address value) {
      refer(value, {Label::attribute, name});
    })});
  }

  PythonObjects& python_;
  const PythonLayout& layout_;
  Address object_;
  const PythonType& type_;
  const Visitor& visit_;
  Link item_link_ = Link::plain;
};

/// With a GIL, two links lie before a tracked object, with flags in their low bits.
bool looks_tracked(const PythonObjects& python, Address address) {
  constexpr unsigned kTrackedBit = 1;
  if (python.layout.is_free_threaded())
    return (python.field<std::uint8_t>(address, python.layout.ob_gc_bits) & kTrackedBit) != 0;
  return may_be_pointer(python.field(address, -16) & ~kLinkFlags) &&
         may_be_pointer(python.field(address, -8) & ~kLinkFlags);
}

}  // namespace

void visit_python_references(PythonObjects& python, Address object, ObjectKind kind, const Visitor& visit) {
  if (!is_leaf(kind)) ReferenceReader(python, object, visit).read(kind);
}

std::uint64_t entries_of(const PythonObjects& python, Address object, ObjectKind kind) {
  using enum ObjectKind;
  if (kind == set) return python.field(object, python.layout.set_used);
  if (kind == lru_cache) return python.length_of(python.field(object, python.layout.header_bytes() + cache_dict));
  return kind == dict || kind == list || kind == tuple || kind == deque ? python.length_of(object) : 0;
}

std::uint64_t most_entries_of(const PythonObjects& python, Address object, ObjectKind kind) {
  if (kind != ObjectKind::deque && kind != ObjectKind::lru_cache) return 0;
  const int offset =
      python.layout.header_bytes() + (kind == ObjectKind::deque ? +deque_most_items : +cache_most_entries);
  return static_cast<std::uint64_t>(std::max<std::int64_t>(python.field<std::int64_t>(object, offset), 0));
}

Elements elements_of_array(const PythonObjects& python, Address array) {
  const int start = python.layout.header_bytes();
  const Address dtype = python.field(array, start + array_dtype);
  const char kind = python.field<char>(dtype, start + dtype_kind);
  Elements elements{kind == 'b' ? "bool" : (kind == 'O' ? "object" : "")};
  if (std::string_view("fiuc").find(kind) != std::string_view::npos)
    elements.dtype = kind + std::to_string(8 * item_bytes_of(python, dtype));
  for (int axis = 0; axis < std::min(python.field<int>(array, start + array_rank), kMostArrayRank); ++axis)
    elements.shape.push_back(python.field<std::int64_t>(python.field(array, start + array_shape), 8 * axis));
  return elements;
}

Address attribute_of(PythonObjects& python, Address object, std::string_view name) {
  Address value = 0;
  visit_python_references(python, object, python.kind_of(object), {[&](const Reference& one) {
                            if (one.label.form == Label::attributes) value = python.entry_named(one.target, name);
                            if (one.label.form == Label::attribute && python.text_of(one.label.value) == name)
                              value = one.target;
                          }});
  return value;
}

bool is_key_in_cache(const PythonObjects& python, Address entry, Address target) {
  return python.field(entry, python.layout.header_bytes() + cache_entry_key) == target;
}

bool is_in_collectors_list(PythonObjects& python, Address object) {
  if (python.layout.is_free_threaded()) return python.field(object, 0) == 0 || may_be_pointer(python.field(object, 0));
  const Address links = object - 16;
  const auto link = [&](Address place, int offset) { return python.field(place, offset) & ~kLinkFlags; };
  return link(link(links, 0), 8) == links || link(link(links, 8), 0) == links;
}

void visit_tracked_objects(PythonObjects& python, Extent memory,
                           const std::function<void(Address, ObjectKind)>& visit) {
  const Address alignment = python.layout.is_free_threaded() ? 8 : 16;
  for (Address at = memory.begin; at < memory.end(); at += alignment) {
    if (!may_be_pointer(python.field(at, python.layout.ob_type)) || python.reference_count_of(at) == 0 ||
        !looks_tracked(python, at))
      continue;
    if (const PythonType& type = python.type_of(at); type.has(PythonType::kHasCollector)) visit(at, type.kind);
  }
}

}  // namespace memprobe::heap
