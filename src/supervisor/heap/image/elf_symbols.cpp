#include "supervisor/heap/image/elf_symbols.h"

#include <elf.h>
#include <libelf.h>

namespace memprobe::heap {
namespace {

constexpr std::uint64_t kMostTableEntries = 4096;

struct SymbolTables {
  Address bias = 0;  ///< what the loader has added to the file's addresses
  Address symbols = 0;
  Address names = 0;
  Address gnu_hashes = 0;
  Address old_hashes = 0;
};

SymbolTables tables_of(CachedMemory& memory, Address start) {
  const auto header = memory.read<Elf64_Ehdr>(start);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_ident[EI_CLASS] != ELFCLASS64) return {};
  SymbolTables tables;
  Address dynamic = 0;
  for (std::size_t i = 0; i < header.e_phnum; ++i) {
    const auto segment = memory.read<Elf64_Phdr>(start + header.e_phoff + i * sizeof(Elf64_Phdr));
    if (segment.p_type == PT_LOAD && segment.p_offset == 0) tables.bias = start - segment.p_vaddr;
    if (segment.p_type == PT_DYNAMIC) dynamic = segment.p_vaddr;
  }
  for (std::uint64_t i = 0; dynamic != 0 && i < kMostTableEntries; ++i) {
    const auto entry = memory.read<Elf64_Dyn>(tables.bias + dynamic + i * sizeof(Elf64_Dyn));
    // glibc has added the bias to these, and musl has not.
    const Address address = entry.d_un.d_ptr + (entry.d_un.d_ptr < start ? tables.bias : 0);
    if (entry.d_tag == DT_NULL) break;
    if (entry.d_tag == DT_SYMTAB) tables.symbols = address;
    if (entry.d_tag == DT_STRTAB) tables.names = address;
    if (entry.d_tag == DT_GNU_HASH) tables.gnu_hashes = address;
    if (entry.d_tag == DT_HASH) tables.old_hashes = address;
  }
  return tables;
}

/// The numbers of the symbols whose names have the same bucket as `name`.
std::vector<std::uint32_t> symbols_in_bucket(CachedMemory& memory, const SymbolTables& tables, const char* name) {
  const Address table = tables.gnu_hashes != 0 ? tables.gnu_hashes : tables.old_hashes;
  const auto word = [&](std::uint64_t position) { return memory.read<std::uint32_t>(table + 4 * position); };
  const std::uint64_t buckets = table != 0 ? word(0) : 0;
  std::vector<std::uint32_t> numbers;
  if (buckets == 0) return numbers;
  if (tables.gnu_hashes == 0) {
    for (std::uint32_t one = word(2 + elf_hash(name) % buckets); one != 0 && numbers.size() < kMostTableEntries;
         one = word(2 + buckets + one))
      numbers.push_back(one);
    return numbers;
  }
  // After four words and a filter come the buckets, and then hashes whose lowest bit ends a bucket.
  const std::uint64_t first_bucket = 4 + 2 * std::uint64_t{word(2)};
  for (std::uint32_t one = word(first_bucket + elf_gnu_hash(name) % buckets);
       one != 0 && numbers.size() < kMostTableEntries; ++one) {
    numbers.push_back(one);
    if (word(first_bucket + buckets + one - word(1)) % 2 == 1) break;
  }
  return numbers;
}

}  // namespace

Address exported_symbol(CachedMemory& memory, Address start, std::string_view name) {
  const SymbolTables tables = tables_of(memory, start);
  for (const std::uint32_t number : symbols_in_bucket(memory, tables, std::string(name).c_str())) {
    const auto symbol = memory.read<Elf64_Sym>(tables.symbols + number * sizeof(Elf64_Sym));
    if (symbol.st_shndx != SHN_UNDEF && memory.text_at(tables.names + symbol.st_name, name.size() + 1) == name)
      return tables.bias + symbol.st_value;
  }
  return 0;
}

}  // namespace memprobe::heap
