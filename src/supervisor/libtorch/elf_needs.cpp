#include "supervisor/libtorch/elf_needs.h"

#include <gelf.h>

#include <filesystem>
#include <memory>

#include "common/base/errors.h"
#include "common/base/files.h"

namespace memprobe {
namespace {

bool is_python_symbol(std::string_view name) {
  return name.starts_with("Py") || name.starts_with("_Py") || name.find("pybind11") != std::string_view::npos ||
         name.find("THP") != std::string_view::npos;
}

void read_section(Elf* elf, Elf_Scn* section, Words& linked, ElfNeeds& needs) {
  GElf_Shdr header;
  if (gelf_getshdr(section, &header) == nullptr || (header.sh_type != SHT_DYNAMIC && header.sh_type != SHT_DYNSYM))
    return;
  Elf_Data* data = elf_getdata(section, nullptr);
  const auto text = [&](std::size_t offset) {
    const char* found = elf_strptr(elf, header.sh_link, offset);
    return std::string(found == nullptr ? "" : found);
  };
  GElf_Dyn entry;
  for (int i = 0; header.sh_type == SHT_DYNAMIC && gelf_getdyn(data, i, &entry) != nullptr; ++i) {
    if (entry.d_tag == DT_NEEDED) linked.push_back(text(entry.d_un.d_val));
  }
  GElf_Sym symbol;
  for (int i = 0; header.sh_type == SHT_DYNSYM && gelf_getsym(data, i, &symbol) != nullptr; ++i) {
    const std::string name = symbol.st_shndx == SHN_UNDEF ? text(symbol.st_name) : "";
    needs.calls_python = needs.calls_python || is_python_symbol(name);
    needs.calls_asan = needs.calls_asan || name == "__asan_init";
    needs.registers_kernels =
        needs.registers_kernels || name.starts_with("_ZN5torch7Library") || name.starts_with("aoti_torch_library_");
  }
}

void add_needs(const std::filesystem::path& path, ElfNeeds& needs) {
  const UniqueFd file = open_regular_file(path);
  elf_version(EV_CURRENT);
  const std::unique_ptr<Elf, decltype(&elf_end)> elf(elf_begin(file.get(), ELF_C_READ_MMAP, nullptr), elf_end);
  GElf_Ehdr header;
  if (gelf_getehdr(elf.get(), &header) == nullptr || header.e_type != ET_DYN) {
    throw CannotCheck(quote(path.string()) +
                      " is not a shared library; operators written in Python or Triton are out of reach");
  }
  Words linked;
  for (Elf_Scn* section = nullptr; (section = elf_nextscn(elf.get(), section)) != nullptr;)
    read_section(elf.get(), section, linked, needs);
  // In a folder of LibTorch's own or of a whole environment, the neighbours are not part of the extension.
  std::error_code ignored;
  const bool has_own_folder = !exists(path.parent_path() / "libc10.so", ignored);
  for (const std::string& name : linked) {
    const std::filesystem::path neighbour = path.parent_path() / name;
    if (needs.libraries.insert(name).second && has_own_folder && is_regular_file(neighbour, ignored))
      add_needs(neighbour, needs);
  }
}

}  // namespace

ElfNeeds read_elf_needs(const std::string& path) {
  ElfNeeds needs;
  add_needs(path, needs);
  return needs;
}

}  // namespace memprobe
