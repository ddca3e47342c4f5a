#include "in_process/program/runtime/libraries.h"

#include <array>
#include <string_view>
#include <utility>

#include "common/base/python_files.h"
#include "in_process/program/runtime/next.h"
#include "in_process/program/runtime/process.h"

/// The build gives this name to the C library's function, and sends all other calls of it to unwinder.cpp.
extern "C" decltype(dl_iterate_phdr) __real_dl_iterate_phdr;

namespace memprobe::guard {
namespace {

constexpr unsigned kIndexBits = 12;
constexpr std::size_t kMaxLibraries = std::size_t{1} << kIndexBits;
constexpr unsigned kPageBits = 12;

/// The loader's lock keeps writers apart, and readers need none.
constinit struct {
  std::array<LibraryInfo, kMaxLibraries> entries;  ///< the first is for code in no library, or in one without room
  std::atomic<std::size_t> listed;                 ///< after that one
  std::atomic<std::uint64_t> changes;
  std::uint64_t loads;  ///< the loader's count, at the last change
  /// Each holds the number of a page of code, and below that the index of its library.
  std::array<std::atomic<std::uint64_t>, 8192> by_page;
} libraries{};

std::span<LibraryInfo> listed_libraries() { return std::span(libraries.entries).subspan(1, libraries.listed); }

std::string_view file_name(std::string_view path) {
  path.remove_prefix(path.rfind('/') + 1);
  return path;
}

KnownLibrary recognise(const ElfImage& image, std::string_view path) {
  const std::string_view name = file_name(path);
  if (image.extent().holds(address_of(&libraries))) return {name, LibraryRole::memprobe, Owner::runtime};
  if (image.defines("Py_IsInitialized")) return {name, LibraryRole::interpreter, Owner::runtime};
  KnownLibrary known = known_library(name);
  if (!name.empty() && image.defines("_ZN3c109alloc_cpuEm")) known.role = LibraryRole::c10;
  path.remove_suffix(name.size());
  if (path.ends_with("/lib-dynload/")) known.owner = Owner::runtime;
  // These include the libraries that PyTorch opens by itself.
  if (package_of(path) == "nvidia" && known.owner == Owner::extension) known.owner = Owner::libtorch;
  return known;
}

/// A library belongs to whoever needs it. But libffi makes the calls of ctypes, which are the user's.
void claim_needed_libraries(const LibraryInfo& user) {
  user.image.for_each_needed([&](std::string_view needed) {
    const std::uint64_t name_hash = hash_text(0, file_name(needed));
    for (LibraryInfo& library : listed_libraries()) {
      if (library.name_hash != name_hash || library.presence != Presence::loaded || library.owner != Owner::extension ||
          library.role == LibraryRole::ffi)
        continue;
      library.owner = user.owner.load();
      claim_needed_libraries(library);
    }
  });
}

/// A library that is loaded again gets its old entry back, so that a loop of dlopen and dlclose needs no more room.
void list_library(const dl_phdr_info& loaded) {
  const std::uint64_t path_hash = hash_text(0, loaded.dlpi_name);
  const auto found = std::ranges::find(listed_libraries(), path_hash, &LibraryInfo::path_hash);
  const bool is_new = found == listed_libraries().end();
  if (is_new && libraries.listed + 1 == kMaxLibraries) return;
  LibraryInfo& library = is_new ? libraries.entries[libraries.listed + 1] : *found;
  library.last_listed = libraries.changes;
  if (library.presence == Presence::loaded && library.image.base() == loaded.dlpi_addr) return;
  library.presence = Presence::gone;
  library.image = ElfImage(loaded);
  library.path = loaded.dlpi_name;
  library.path_hash = path_hash;
  library.name_hash = hash_text(0, file_name(library.path));
  const KnownLibrary known = recognise(library.image, library.path);
  library.role = known.role;
  library.owner = known.owner;
  library.presence = Presence::loaded;
  if (is_new) ++libraries.listed;
}

void list_libraries() {
  ++libraries.changes;
  libraries.entries[0].owner = Owner::extension;
  const std::size_t known = listed_libraries().size();
  __real_dl_iterate_phdr(
      [](dl_phdr_info* loaded, std::size_t, void*) {
        list_library(*loaded);
        return 0;
      },
      nullptr);
  for (LibraryInfo& library : listed_libraries()) {
    if (library.last_listed != libraries.changes) library.presence = Presence::gone;
  }
  for (const LibraryInfo& library : listed_libraries().subspan(known)) {
    if (library.owner != Owner::extension) claim_needed_libraries(library);
  }
  for (auto& cell : libraries.by_page) cell.store(0, std::memory_order_relaxed);
}

}  // namespace

/// The loader's lock is recursive, and is held throughout the one callback.
void refresh_libraries() {
  __real_dl_iterate_phdr(
      [](dl_phdr_info* first, std::size_t, void*) {
        if (std::exchange(libraries.loads, first->dlpi_adds) != first->dlpi_adds) list_libraries();
        return 1;
      },
      nullptr);
}

LibraryInfo& library_of(const void* address) {
  const std::uint64_t page = address_of(address) >> kPageBits;
  std::atomic<std::uint64_t>& cell = libraries.by_page[mix(0, page) % libraries.by_page.size()];
  if (const std::uint64_t known = cell.load(std::memory_order_acquire); known >> kIndexBits == page)
    return libraries.entries[known % kMaxLibraries];
  std::size_t index = libraries.listed;
  while (index != 0 && (libraries.entries[index].presence == Presence::gone ||
                        !libraries.entries[index].image.extent().holds(address_of(address))))
    --index;
  cell.store(page << kIndexBits | index, std::memory_order_release);
  return libraries.entries[index];
}

std::span<const LibraryInfo> known_libraries() { return listed_libraries(); }

const LibraryInfo* library_with(LibraryRole role) {
  const auto found = std::ranges::find_if(listed_libraries(), [&](const LibraryInfo& library) {
    return library.presence != Presence::gone && library.role == role;
  });
  return found == listed_libraries().end() ? nullptr : &*found;
}

std::uint64_t library_changes() { return libraries.changes; }

/// Each library calls this with an address of its own, as it is unloaded or the process exits.
extern "C" [[gnu::visibility("default")]] void __cxa_finalize(void* library) {
  next().finalize(library);
  Presence loaded = Presence::loaded;
  library_of(library).presence.compare_exchange_strong(loaded, Presence::finalised);
}

}  // namespace memprobe::guard
