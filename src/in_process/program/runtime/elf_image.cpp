#include "in_process/program/runtime/elf_image.h"

#include <algorithm>

namespace memprobe::guard {

ElfImage::ElfImage(const dl_phdr_info& library)
    : base_(library.dlpi_addr), segments_(library.dlpi_phdr, library.dlpi_phnum), extent_{UINTPTR_MAX, 0} {
  for (const Segment& segment : segments_) {
    const std::uintptr_t begin = base_ + segment.p_vaddr;
    if (segment.p_type == PT_DYNAMIC) dynamic_ = reinterpret_cast<const ElfW(Dyn)*>(begin);
    if (segment.p_type == PT_LOAD)
      extent_ = {std::min(extent_.begin, begin), std::max(extent_.end, begin + segment.p_memsz)};
  }
  read_dynamic_section();
}

void ElfImage::read_dynamic_section() {
  for (const auto* entry = dynamic_; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
    // The loader leaves these relative where the section is read-only.
    const std::uintptr_t address = entry->d_un.d_ptr + (extent_.holds(entry->d_un.d_ptr) ? 0 : base_);
    const auto* words = reinterpret_cast<const std::uint32_t*>(address);
    if (entry->d_tag == DT_STRTAB) strings_ = reinterpret_cast<const char*>(address);
    if (entry->d_tag == DT_SYMTAB) symbols_ = reinterpret_cast<Symbol*>(address);
    if (entry->d_tag == DT_GNU_HASH) {
      // Its header counts the buckets, the symbols that it leaves out, and the words of a filter that comes first.
      has_gnu_hash_ = true;
      buckets_ = {words + 4 + words[2] * (sizeof(ElfW(Addr)) / sizeof *words), words[0]};
      chains_ = buckets_.data() + buckets_.size() - words[1];
    } else if (entry->d_tag == DT_HASH && !has_gnu_hash_) {
      buckets_ = {words + 2, words[0]};
      chains_ = buckets_.data() + buckets_.size();
    }
  }
}

const ElfImage::Segment* ElfImage::segment_at(std::uintptr_t address) const {
  const auto found = std::ranges::find_if(segments_, [&](const Segment& segment) {
    return segment.p_type == PT_LOAD && address - base_ - segment.p_vaddr < segment.p_memsz;
  });
  return found == segments_.end() ? nullptr : &*found;
}

AddressRange ElfImage::function(std::string_view name) const {
  AddressRange code;
  for_each_version(name, [&](const Symbol& symbol) {
    code = {base_ + symbol.st_value, base_ + symbol.st_value + symbol.st_size};
  });
  return code;
}

std::size_t ElfImage::bucket_of(std::string_view name) const {
  std::uint32_t gnu = 5381;
  std::uint32_t system_v = 0;
  for (const char letter : name) {
    gnu = gnu * 33 + static_cast<unsigned char>(letter);
    system_v = (system_v << 4U) + static_cast<unsigned char>(letter);
    system_v = (system_v ^ (system_v >> 24U & 0xf0U)) & 0x0fffffffU;
  }
  return buckets_.empty() ? 0 : (has_gnu_hash_ ? gnu : system_v) % buckets_.size();
}

std::uint32_t ElfImage::after(std::uint32_t index) const {
  if (!has_gnu_hash_) return chains_[index];
  return (chains_[index] & 1U) != 0 ? 0 : index + 1;
}

}  // namespace memprobe::guard
