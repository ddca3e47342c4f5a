#include "runner/elf_needs.h"

#include <gelf.h>

#include <memory>

#include "core/errors.h"
#include "os/files.h"
#include "runner/elfutils.h"

namespace memprobe {
namespace {

bool is_python_symbol(std::string_view name) {
  return name.starts_with("Py") || name.starts_with("_Py") || name.find("pybind11") != std::string_view::npos ||
         name.find("THP") != std::string_view::npos;
}

void read_section(Elf* elf, Elf_Scn* section, ElfNeeds& needs) {
  GElf_Shdr header;
  if (MEMPROBE_DW(gelf_getshdr)(section, &header) == nullptr ||
      (header.sh_type != SHT_DYNAMIC && header.sh_type != SHT_DYNSYM))
    return;
  Elf_Data* data = MEMPROBE_DW(elf_getdata)(section, nullptr);
  const auto text = [&](std::size_t offset) {
    const char* found = MEMPROBE_DW(elf_strptr)(elf, header.sh_link, offset);
    return std::string(found == nullptr ? "" : found);
  };
  GElf_Dyn entry;
  for (int i = 0; header.sh_type == SHT_DYNAMIC && MEMPROBE_DW(gelf_getdyn)(data, i, &entry) != nullptr; ++i) {
    if (entry.d_tag == DT_NEEDED) needs.libraries.push_back(text(entry.d_un.d_val));
  }
  GElf_Sym symbol;
  for (int i = 0; header.sh_type == SHT_DYNSYM && MEMPROBE_DW(gelf_getsym)(data, i, &symbol) != nullptr; ++i) {
    const std::string name = symbol.st_shndx == SHN_UNDEF ? text(symbol.st_name) : "";
    needs.calls_python = needs.calls_python || is_python_symbol(name);
    needs.calls_asan = needs.calls_asan || name == "__asan_init";
  }
}

}  // namespace

ElfNeeds read_elf_needs(const std::string& path) {
  const UniqueFd file = open_regular_file(path);
  MEMPROBE_DW(elf_version)(EV_CURRENT);
  const std::unique_ptr<Elf, decltype(&elf_end)> elf(MEMPROBE_DW(elf_begin)(file.get(), ELF_C_READ_MMAP, nullptr),
                                                     MEMPROBE_DW(elf_end));
  GElf_Ehdr header;
  if (MEMPROBE_DW(gelf_getehdr)(elf.get(), &header) == nullptr || header.e_type != ET_DYN) {
    throw CannotCheck(quote(path) + " is not a shared library; operators written in Python or Triton are out of reach");
  }
  ElfNeeds needs;
  for (Elf_Scn* section = nullptr; (section = MEMPROBE_DW(elf_nextscn)(elf.get(), section)) != nullptr;)
    read_section(elf.get(), section, needs);
  return needs;
}

}  // namespace memprobe
