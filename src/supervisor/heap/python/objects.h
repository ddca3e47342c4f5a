#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "common/layouts/python_fields.h"
#include "memprobe/python_place.h"
#include "supervisor/heap/image/cached_memory.h"
#include "supervisor/heap/objects.h"

namespace memprobe::heap {

struct PythonType {
  static constexpr std::uint64_t kHasInlineValues = 1U << 2U;
  static constexpr std::uint64_t kHasManagedDict = 1U << 4U;
  static constexpr std::uint64_t kIsHeapType = 1U << 9U;
  static constexpr std::uint64_t kHasCollector = 1U << 14U;
  static constexpr std::uint64_t kIsMetatype = 1U << 31U;

  ObjectKind kind = ObjectKind::none;  ///< of its instances; none if it is no type
  bool is_of_class_statement = false;
  std::uint64_t flags = 0;
  std::uint32_t fixed_bytes = 0;
  std::uint32_t item_bytes = 0;
  std::uint32_t built_in_bytes = 0;  ///< the fixed part of the base that gives it its kind
  std::int64_t dict_offset = 0;
  std::int64_t weak_list_offset = 0;

  [[nodiscard]] bool has(std::uint64_t flag) const { return (flags & flag) != 0; }
};

/// Reads the objects of one CPython. Every function takes any address, and checks what it finds.
class PythonObjects : public PythonFields<CachedMemory> {
 public:
  using EntryVisitor = std::function<void(Address key, Address value)>;

  /// Throws UnknownLayout.
  PythonObjects(CachedMemory& cached, const PythonPlace& where);
  PythonObjects(const PythonObjects&) = delete;
  PythonObjects& operator=(const PythonObjects&) = delete;

  /// None unless a live object lies there.
  ObjectKind kind_of(Address address);
  const PythonType& type_of(Address object) { return type_at(field(object, layout.ob_type)); }
  /// Without its module.
  std::string type_name_of(Address object);
  /// 0 for what is no count, and a large number for an object that is never freed.
  [[nodiscard]] std::int32_t reference_count_of(Address object) const;
  [[nodiscard]] std::uint64_t length_of(Address object) const { return field(object, layout.ob_size); }
  /// The object with what lies before it.
  Extent extent_of(Address object);

  /// Empty for anything but a string.
  std::string text_of(Address string, std::size_t most_bytes = 4096);
  /// None for anything but an int or a bool. It must be from 0 to 2^30.
  std::optional<std::uint32_t> small_number_of(Address number);
  /// Empty for anything but bytes.
  std::string bytes_of(Address bytes);
  /// The words of a list or a tuple, where they can be read.
  Extent items_of(Address sequence);
  std::vector<Address> copy_items_of(Address sequence);

  /// The program may replace a container's table while it is read. Then `read` is called again, unless it has returned
  /// true to say that it has found what it needs.
  template <typename Read>
  void with_stable_table(Address container, int table_field, Read read) {
    constexpr int kMostReadings = 4;
    for (int count = 1;; ++count) {
      const Address table = field(container, table_field);
      if (read() || count == kMostReadings) return;
      if (memory.read_anew(container + static_cast<unsigned>(table_field)) == table) return;
      memory.forget_all();
    }
  }

  /// The keys and values of a dict, from a table that was not replaced meanwhile.
  std::vector<std::pair<Address, Address>> copy_entries_of(Address dict);
  /// Returns the memory of the dict's table.
  Extent visit_entries(Address dict, const EntryVisitor& visit);
  /// The same for values whose keys are shared among the instances of a class.
  Extent visit_split_entries(Address keys, Address values, const EntryVisitor& visit);
  /// 0 if it is no dict, or has no such key.
  Address entry_named(Address dict, std::string_view name);
  [[nodiscard]] Address globals_of_module(Address module) const { return field(module, layout.header_bytes()); }
  /// The dict of a module that has been imported, or 0.
  Address globals_of(std::string_view module);

  CachedMemory& memory;
  const PythonPlace place;
  const PythonLayout layout;

 private:
  struct Entries {
    Address first = 0;
    std::uint64_t count = 0;
    std::uint64_t room = 0;  ///< for that many entries
    std::int64_t stride = 0;
    std::int64_t key_offset = 0;  ///< the value follows the key
  };

  const PythonType& type_at(Address address);
  bool is_module_by_mixin(Address type);
  PythonType read_type(Address address);
  ObjectKind kind_by_name(Address type);
  Entries entries_in(Address keys);
  Address search_table_of(Address dict, std::string_view name);
  /// 0 unless they are there and fit.
  [[nodiscard]] Address split_value(Address values, std::uint64_t position) const;

  std::unordered_map<Address, PythonType> types_;
  std::array<std::pair<Address, const PythonType*>, 1024> recent_types_{};
};

}  // namespace memprobe::heap
