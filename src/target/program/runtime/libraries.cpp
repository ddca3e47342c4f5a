#include "target/program/runtime/libraries.h"

#include <link.h>

#include <array>
#include <cstring>
#include <string_view>

#include "target/program/runtime/process.h"
#include "target/program/runtime/python.h"

namespace memprobe::guard {
namespace {

constexpr std::size_t kMaxLibraries = 2048;
constexpr unsigned kIndexBits = 11;
constexpr unsigned kPageBits = 12;
constexpr int kMaxDepth = 4;

/// The first is for code in no library, and for any that there is no room for.
constinit std::array<LibraryInfo, kMaxLibraries> libraries{};
constinit std::size_t library_count = 1;

/// Each holds the number of a page of code, and below that the index of its library.
constinit std::array<std::atomic<std::uint64_t>, 8192> by_page{};

bool starts_with_any(std::string_view text, std::initializer_list<std::string_view> prefixes) {
  return std::any_of(prefixes.begin(), prefixes.end(),
                     [&](std::string_view prefix) { return text.starts_with(prefix); });
}

const char* file_name(const dl_phdr_info& library) {
  const char* slash = std::strrchr(library.dlpi_name, '/');
  return slash == nullptr ? library.dlpi_name : slash + 1;
}

bool holds(const dl_phdr_info& library, const void* address) {
  return std::any_of(library.dlpi_phdr, library.dlpi_phdr + library.dlpi_phnum, [&](const ElfW(Phdr) & segment) {
    return segment.p_type == PT_LOAD && address_of(address) - library.dlpi_addr - segment.p_vaddr < segment.p_memsz;
  });
}

/// Calls `visit` for each loaded library until it returns true. The loader's lock for this is recursive.
template <typename Visit>
void for_each_library(Visit visit) {
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* call) { return (*static_cast<Visit*>(call))(*library) ? 1 : 0; },
      &visit);
}

bool needs(const dl_phdr_info& library, const char* name) {
  const auto* last = library.dlpi_phdr + library.dlpi_phnum;
  const auto* segment =
      std::find_if(library.dlpi_phdr, last, [](const ElfW(Phdr) & one) { return one.p_type == PT_DYNAMIC; });
  if (segment == last) return false;
  const auto* entries = reinterpret_cast<const ElfW(Dyn)*>(library.dlpi_addr + segment->p_vaddr);
  std::uintptr_t strings = 0;
  for (const auto* entry = entries; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == DT_STRTAB) strings = entry->d_un.d_ptr;
  }
  if (strings < library.dlpi_addr) strings += library.dlpi_addr;  // some loaders leave it relative
  for (const auto* entry = entries; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == DT_NEEDED && std::strcmp(reinterpret_cast<const char*>(strings + entry->d_un.d_val), name) == 0)
      return true;
  }
  return false;
}

Owner owner_by_name(const dl_phdr_info& library) {
  const std::string_view name = file_name(library);
  if (holds(library, interpreter_address()) || std::strstr(library.dlpi_name, "/lib-dynload/") != nullptr ||
      starts_with_any(
          name, {"libpython", "libc.so", "libc-", "libpthread", "libdl", "ld-", "libgcc_s", "libnss_", "libmemprobe"}))
    return Owner::runtime;
  // These include the libraries that PyTorch opens by itself.
  if (std::strstr(library.dlpi_name, "-packages/nvidia/") != nullptr) return Owner::libtorch;
  return starts_with_any(name,
                         {"libtorch.", "libtorch_", "libc10", "libmkl_", "libcuda.", "libcudnn", "libnv", "libstdc++"})
             ? Owner::libtorch
             : Owner::extension;
}

/// A library belongs to whoever needs it.
Owner owner_of(const dl_phdr_info& library, int depth = 0) {
  Owner owner = owner_by_name(library);
  // libffi makes the calls of ctypes, which are the user's.
  if (owner != Owner::extension || depth == kMaxDepth || std::string_view(file_name(library)).starts_with("libffi"))
    return owner;
  for_each_library([&](const dl_phdr_info& other) {
    if (needs(other, file_name(library))) owner = owner_of(other, depth + 1);
    return owner != Owner::extension;
  });
  return owner;
}

/// Runs under the loader's lock, which so guards the table too.
std::size_t index_of(const dl_phdr_info& library) {
  const std::uintptr_t base = address_of(library.dlpi_phdr);
  for (std::size_t index = 1; index < library_count; ++index) {
    if (libraries[index].base == base) return index;
  }
  if (library_count == kMaxLibraries) return 0;
  LibraryInfo& added = libraries[library_count];
  added.base = base;
  added.owner = owner_of(library);
  added.is_torch_cpu = std::string_view(file_name(library)).starts_with("libtorch_cpu");
  added.is_c10_or_torch = starts_with_any(file_name(library), {"libc10.", "libtorch_cpu"});
  added.is_memprobe = starts_with_any(file_name(library), {"libmemprobe-guard"});
  added.is_loader = std::string_view(file_name(library)).starts_with("ld-");
  return library_count++;
}

}  // namespace

LibraryInfo& library_of(const void* address) {
  const std::uint64_t page = address_of(address) >> kPageBits;
  std::atomic<std::uint64_t>& cell = by_page[mix(0, page) % by_page.size()];
  if (const std::uint64_t known = cell.load(std::memory_order_acquire); known >> kIndexBits == page)
    return libraries[known % kMaxLibraries];
  std::size_t index = 0;
  libraries[0].owner = Owner::extension;
  for_each_library([&](const dl_phdr_info& library) {
    const bool found = holds(library, address);
    if (found) index = index_of(library);
    return found;
  });
  cell.store(page << kIndexBits | index, std::memory_order_release);
  return libraries[index];
}

}  // namespace memprobe::guard
