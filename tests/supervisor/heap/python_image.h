#pragma once

// Lays out a small Python program's objects, as the headers of one version of CPython and of LibTorch describe them.

#include <bit>
#include <map>

#include "../../fuzz/byte_image.h"
#include "common/layouts/torch_layout.h"

namespace memprobe::heap {

/// A container takes over the reference that each of its items was made with. `again` gives one more.
class PythonImage {
 public:
  using Entries = std::vector<std::pair<Address, Address>>;

  explicit PythonImage(const PythonLayout& of_version) : layout(of_version), bytes_(sizeof(fuzz::ImageHeader), 0) {
    types_["type"] = allocate(kTypeBytes);
    fill_type(types_["type"], "type", kTypeBytes, 0, PythonType::kIsMetatype);
  }

  template <typename Value = std::uint64_t>
  void put(Address place, std::int64_t offset, Value value) {
    if (offset != kNone)
      std::memcpy(&bytes_.at(place - fuzz::kImageStart + static_cast<Address>(offset)), &value, sizeof value);
  }

  Address again(Address object) {
    ++bytes_.at(object - fuzz::kImageStart + static_cast<unsigned>(layout.ob_refcnt));
    return object;
  }

  Address string(const std::string& text) {
    constexpr unsigned kInterned = 1;
    constexpr unsigned kCompactAscii = 1 | 8 | 16;
    const Address made = object("str", static_cast<unsigned>(layout.str_ascii_data), text.size() + 1, false);
    put(made, layout.ob_size, text.size());
    put(made, layout.str_state, kCompactAscii << static_cast<unsigned>(layout.str_kind_bit) | kInterned);
    bytes_.replace(made - fuzz::kImageStart + static_cast<unsigned>(layout.str_ascii_data), text.size(), text);
    return made;
  }

  Address tuple(const std::vector<Address>& items) {
    const Address made = object("tuple", static_cast<unsigned>(layout.tuple_items), 8 * items.size());
    put(made, layout.ob_size, items.size());
    put_words(made + static_cast<unsigned>(layout.tuple_items), items);
    return made;
  }

  /// Addresses of types, as in a class's bases, that lie just as the links, the count and the type of a tuple do.
  Address table_like_a_tuple_of(Address item) {
    tuple({});
    return 16 + words({types_["type"], types_["type"], types_["type"], types_["tuple"], 1, item});
  }

  Address list(const std::vector<Address>& items = {}) { return fill_list(object("list", 56), items); }

  Address fill_list(Address made, const std::vector<Address>& items) {
    put(made, layout.ob_size, items.size());
    put(made, layout.list_items, words(items));
    return made;
  }

  /// Its table has indexes of one byte, and entries with hashes.
  Address dict(const Entries& entries) {
    const std::uint64_t indexes = std::bit_ceil(entries.size() + 8);
    const Address keys = allocate(static_cast<unsigned>(layout.dk_indices) + indexes + 24 * entries.size());
    put(keys, layout.dk_size, indexes);
    put(keys, layout.dk_log2_index_bytes, static_cast<std::uint8_t>(std::countr_zero(indexes)));
    put(keys, layout.dk_nentries, entries.size());
    for (std::size_t i = 0; i < entries.size(); ++i)
      put_words(keys + static_cast<unsigned>(layout.dk_indices) + indexes + 24 * i,
                {0, entries[i].first, entries[i].second});
    const Address made = object("dict", 64);
    put(made, layout.ob_size, entries.size());
    put(made, layout.ma_keys, keys);
    return made;
  }

  /// Its data is a counted block of that site.
  Address tensor(std::uint32_t site, std::uint64_t elements = kBlockBytes, std::uint16_t device = 0) {
    const torch_layout::Tensor& fields = torch_layout::kTensors.back();
    const Address storage = cxx_object("N3c1011StorageImplE", 112);
    put(storage, torch_layout::kAfterNarrowCounts, block(site));
    put(storage, torch_layout::kAfterNarrowCounts + torch_layout::kDeviceAfterData, device);
    put(storage, torch_layout::kAfterNarrowCounts + torch_layout::kSizeAfterData, kBlockBytes);
    const Address own = cxx_object("N3c1010TensorImplE", 176);
    put(own, fields.storage, storage);
    put(own, fields.numel, elements);
    const Address made = object("torch._C.TensorBase", 64);
    put(made, layout.header_bytes(), own);
    put(own, fields.python_object, made);
    return made;
  }

  /// The reader never looks into one, so it lies outside the image.
  Address block(std::uint32_t site) {
    const Address address = 2 * fuzz::kImageStart + blocks_.size() * kBlockBytes;
    blocks_.push_back({.address = address,
                       .size = kBlockBytes,
                       .bytes = kBlockBytes,
                       .site = site,
                       .role = Role::tensors,
                       .maker = Maker::objects});
    return address;
  }

  /// Returns the dict of its globals.
  Address add_module(const std::string& name, Entries globals) {
    globals.emplace_back(string("__name__"), string(name));
    const Address own = dict(globals);
    const Address module = object("module", 72);
    put(types_["module"], layout.tp_dictoffset, layout.header_bytes());
    put(module, layout.header_bytes(), own);
    modules_.emplace_back(string(name), module);
    return own;
  }

  /// The image of a script with those global variables, which is running `train` with those local ones.
  std::string script(Entries globals, const Entries& locals = {}, const std::vector<Address>& constants = {}) {
    const Address own = add_module("__main__", std::move(globals));
    const fuzz::ImageHeader header{{static_cast<unsigned>(layout.minor_version), layout.is_free_threaded() ? 1U : 0U,
                                    dict(modules_), thread_running(frame(own, locals, constants))},
                                   block_tables()};
    put(fuzz::kImageStart, 0, header);
    return bytes_;
  }

  static constexpr std::uint64_t kBlockBytes = 1 << 20;
  const PythonLayout layout;

 private:
  static constexpr std::uint64_t kTypeBytes = 384;

  Address allocate(std::uint64_t size) {
    const std::size_t start = (bytes_.size() + 15) / 16 * 16;
    bytes_.resize(start + std::max<std::uint64_t>(size, 8));
    return fuzz::kImageStart + start;
  }

  void put_words(Address place, const std::vector<Address>& all) {
    for (std::size_t i = 0; i < all.size(); ++i) put(place + 8 * i, 0, all[i]);
  }

  Address words(const std::vector<Address>& all) {
    const Address place = allocate(8 * all.size());
    put_words(place, all);
    return place;
  }

  Address c_string(const std::string& text) {
    const Address place = allocate(text.size() + 1);
    bytes_.replace(place - fuzz::kImageStart, text.size(), text);
    return place;
  }

  void fill_type(Address type, const std::string& name, std::uint64_t size, std::uint64_t item, std::uint64_t flags) {
    put(again(type), layout.ob_type, types_["type"]);
    put(type, layout.tp_name, c_string(name));
    put(type, layout.tp_basicsize, size);
    put(type, layout.tp_itemsize, item);
    put(type, layout.tp_flags, flags);
  }

  Address object(const std::string& type, std::uint64_t size, std::uint64_t more = 0, bool is_tracked = true) {
    if (!types_.contains(type))
      fill_type(types_[type] = allocate(kTypeBytes), type, size, type == "tuple" ? 8 : 0,
                is_tracked ? PythonType::kHasCollector : 0);
    const Address made = allocate(16 + size + more) + 16;
    put(again(made), layout.ob_type, types_[type]);
    if (is_tracked) put_words(made - 16, {made - 16, made - 16});
    if (is_tracked) put<std::uint8_t>(made, layout.ob_gc_bits, 1);
    return made;
  }

  /// It has one user. Before its vtable lies its `type_info`, which has a vtable and a name too.
  Address cxx_object(const std::string& name, std::uint64_t size) {
    const auto vtable_for = [&](Address its_own_vtable, const std::string& of) {
      return words({words({its_own_vtable, c_string(of)}), 0}) + 8;
    };
    if (!types_.contains(name)) types_[name] = vtable_for(vtable_for(0, "N10__cxxabiv117__class_type_infoE"), name);
    const Address made = allocate(size);
    put_words(made, {types_[name], 1 + (std::uint64_t{1} << 32U)});
    return made;
  }

  Address frame(Address globals, const Entries& locals, const std::vector<Address>& constants) {
    std::vector<Address> names;
    std::vector<Address> values;
    for (const auto& [name, value] : locals) {
      names.push_back(name);
      values.push_back(value);
    }
    const Address code = object("code", 256, 0, false);
    put(code, layout.co_filename, string("/demo/train.py"));
    put(code, layout.co_name, string("train"));
    put(code, layout.co_consts, tuple(constants));
    put(code, layout.co_varnames, tuple(names));
    const auto size = static_cast<unsigned>(layout.f_localsplus);
    const Address made =
        layout.frames_are_objects() ? object("frame", size, 8 * values.size()) : allocate(size + 8 * values.size());
    put(made, layout.f_code, code);
    put(made, layout.f_globals, again(globals));
    put_words(made + size, values);
    return made;
  }

  Address thread_running(Address innermost) {
    const Address thread = allocate(160);
    put(thread, layout.ts_frame, layout.cframe_frame == kNone ? innermost : words({innermost, innermost}));
    return thread;
  }

  /// All objects lie in one pool.
  Address block_tables() {
    constexpr std::uint64_t kCellBytes = 8 + sizeof(LiveBlock);
    blocks_.push_back(
        {.address = fuzz::kImageStart, .size = bytes_.size(), .site = kNoSite, .maker = Maker::python_pool});
    const Address cells = allocate(kCellBytes * blocks_.size());
    for (std::size_t i = 0; i < blocks_.size(); ++i) {
      put(cells + i * kCellBytes, 0, blocks_[i].address);
      put(cells + i * kCellBytes, 8, blocks_[i]);
    }
    return words({cells, blocks_.size(), kCellBytes, 0, 0, 0});
  }

  std::string bytes_;
  std::map<std::string, Address> types_;
  Entries modules_;
  std::vector<LiveBlock> blocks_;
};

}  // namespace memprobe::heap
