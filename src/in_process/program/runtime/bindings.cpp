#include "in_process/program/runtime/bindings.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>

#include "in_process/program/runtime/next.h"

namespace memprobe::guard {
namespace {

/// UCX and its like look these up in order to patch their code, and so hear of glibc's own calls too.
constexpr std::array<std::string_view, 6> kPatchedByOthers{"mmap", "mmap64", "munmap", "mremap", "madvise", "shmat"};

bool is_allocator(std::string_view name) {
  return name.starts_with("_Zn") || name.starts_with("_Zd") || name == "free" || name.ends_with("memalign") ||
         name.find("alloc") != std::string_view::npos;
}

/// Another library that stands between ours and the runtime may look the function up later, and would then call itself
/// through us. Those behind malloc have been made to look theirs up already.
bool should_redirect(std::string_view name, const LibraryInfo& runtime, const LibraryInfo& ours) {
  if (!runtime.image.defines(name) || std::ranges::count(kPatchedByOthers, name) != 0) return false;
  return std::none_of(known_libraries().data(), is_allocator(name) ? &ours : &runtime, [&](const LibraryInfo& other) {
    return &other != &ours && other.presence == Presence::loaded && other.image.defines(name);
  });
}

void call_each_platform_function() {
  for (const Allocation& allocation : {Allocation{.size_bytes = 64}, Allocation{.size_bytes = 64, .zeroed = true},
                                       Allocation{.size_bytes = 64, .alignment_bytes = 64}}) {
    void* block = platform_allocate(allocation);
    void* moved = block == nullptr ? nullptr : platform_reallocate(block, platform_usable_size(block));
    platform_free(moved != nullptr ? moved : block);
  }
}

bool set_address(ElfImage::Symbol& symbol, const ElfImage& image, std::uintptr_t address) {
  const ElfImage::Segment* segment = image.segment_at(address_of(&symbol));
  if (segment == nullptr) return false;
  const int usual =
      PROT_READ | ((segment->p_flags & PF_W) != 0 ? PROT_WRITE : 0) | ((segment->p_flags & PF_X) != 0 ? PROT_EXEC : 0);
  void* page = bytes_at(align_down(address_of(&symbol.st_value), system_page_bytes()));
  if (next().mprotect(page, system_page_bytes(), usual | PROT_WRITE) != 0) return false;
  symbol.st_value = address - image.base();
  return next().mprotect(page, system_page_bytes(), usual) == 0;
}

}  // namespace

bool redirect_symbols_of(const LibraryInfo& library) {
  if (library.role != LibraryRole::libc && library.role != LibraryRole::cxx_runtime) return true;
  const LibraryInfo* ours = library_with(LibraryRole::memprobe);
  if (ours == nullptr) return false;
  call_each_platform_function();
  bool written = true;
  ours->image.for_each_function([&](std::string_view name) {
    if (!should_redirect(name, library, *ours)) return;
    library.image.for_each_version(name, [&](ElfImage::Symbol& symbol) {
      written = set_address(symbol, library.image, ours->image.function(name).begin) && written;
    });
  });
  return written;
}

void redirect_libc_function(std::string_view name, const void* function) {
  const auto defines_it = [&](const LibraryInfo& one) {
    return one.presence == Presence::loaded && one.image.defines(name);
  };
  const auto libc = std::ranges::find_if(known_libraries(), defines_it);
  if (std::ranges::count_if(known_libraries(), defines_it) != 1 || libc->role != LibraryRole::libc) return;
  redirect_function(name, function);
}

bool redirect_function(std::string_view name, const void* function) {
  bool written = true;
  for (const LibraryInfo& library : known_libraries()) {
    if (library.presence != Presence::loaded) continue;
    library.image.for_each_version(name, [&](ElfImage::Symbol& symbol) {
      written = set_address(symbol, library.image, address_of(function)) && written;
    });
  }
  return written;
}

}  // namespace memprobe::guard
