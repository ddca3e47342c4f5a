#pragma once

#include <link.h>

#include <cstdint>
#include <span>
#include <string_view>

#include "in_process/guard/address_space.h"

namespace memprobe::guard {

/// Reads a loaded library's dynamic section, as `dlsym` would, but with no lock and no allocation.
class ElfImage {
 public:
  using Symbol = ElfW(Sym);
  using Segment = ElfW(Phdr);

  ElfImage() = default;
  explicit ElfImage(const dl_phdr_info& library);

  [[nodiscard]] std::uintptr_t base() const { return base_; }
  [[nodiscard]] std::span<const Segment> segments() const { return segments_; }
  /// From the start of its first segment to the end of its last. This alone stays valid once it is unloaded.
  [[nodiscard]] AddressRange extent() const { return extent_; }
  /// The loaded segment that holds the address, or null.
  [[nodiscard]] const Segment* segment_at(std::uintptr_t address) const;

  /// The code of a function that it exports. It begins at 0 when there is none.
  [[nodiscard]] AddressRange function(std::string_view name) const;
  [[nodiscard]] bool defines(std::string_view name) const { return function(name).begin != 0; }

  /// Visits each version of a function that it exports.
  template <typename Visit>
  void for_each_version(std::string_view name, Visit visit) const {
    for_each_in_bucket(bucket_of(name), [&](Symbol& symbol) {
      if (name == name_of(symbol)) visit(symbol);
    });
  }

  /// Visits the name of each function that it exports.
  template <typename Visit>
  void for_each_function(Visit visit) const {
    for (std::size_t bucket = 0; bucket < buckets_.size(); ++bucket)
      for_each_in_bucket(bucket, [&](const Symbol& symbol) { visit(name_of(symbol)); });
  }

  /// Visits the name of each library that it needs.
  template <typename Visit>
  void for_each_needed(Visit visit) const {
    for (const auto* entry = dynamic_; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == DT_NEEDED) visit(std::string_view(strings_ + entry->d_un.d_val));
    }
  }

 private:
  void read_dynamic_section();
  [[nodiscard]] std::string_view name_of(const Symbol& symbol) const { return strings_ + symbol.st_name; }
  [[nodiscard]] std::size_t bucket_of(std::string_view name) const;
  /// The symbol after that one in its bucket, or 0.
  [[nodiscard]] std::uint32_t after(std::uint32_t index) const;

  template <typename Visit>
  void for_each_in_bucket(std::size_t bucket, Visit visit) const {
    for (std::uint32_t index = buckets_.empty() ? 0 : buckets_[bucket]; index != 0; index = after(index)) {
      Symbol& symbol = symbols_[index];
      if (symbol.st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol.st_info) == STT_FUNC) visit(symbol);
    }
  }

  std::uintptr_t base_ = 0;
  std::span<const Segment> segments_;
  AddressRange extent_;
  const ElfW(Dyn) * dynamic_ = nullptr;
  const char* strings_ = nullptr;
  Symbol* symbols_ = nullptr;
  bool has_gnu_hash_ = false;  ///< otherwise the table is System V's
  std::span<const std::uint32_t> buckets_;
  const std::uint32_t* chains_ = nullptr;  ///< by the index of a symbol
};

}  // namespace memprobe::guard
