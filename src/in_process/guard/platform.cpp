#include "in_process/guard/platform.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <ctime>

namespace memprobe::guard {
namespace {

struct Next {
  decltype(&::malloc) malloc;
  decltype(&::calloc) calloc;
  decltype(&::realloc) realloc;
  decltype(&::posix_memalign) posix_memalign;
  decltype(&::free) free;
  decltype(&::malloc_usable_size) usable_size;
};

// The first allocation of a process comes before its second thread, so these need no lock.
Next next{};
bool resolving = false;

/// dlsym may allocate while it looks for malloc. Those few blocks come from here and are never reused.
alignas(kMallocAlignment) std::array<unsigned char, 4096> bootstrap;
std::size_t bootstrap_used = 0;

bool in_bootstrap(const void* block) { return address_of(block) - address_of(bootstrap.data()) < bootstrap.size(); }

template <typename Function>
void resolve(Function& function, const char* name) {
  function = reinterpret_cast<Function>(dlsym(RTLD_NEXT, name));
}

bool resolved() {
  if (resolving) return false;
  if (next.malloc != nullptr) return true;
  resolving = true;
  resolve(next.free, "free");
  resolve(next.calloc, "calloc");
  resolve(next.realloc, "realloc");
  resolve(next.posix_memalign, "posix_memalign");
  resolve(next.usable_size, "malloc_usable_size");
  resolve(next.malloc, "malloc");
  resolving = false;
  return true;
}

}  // namespace

void* platform_allocate(const Allocation& allocation) {
  if (!resolved()) {
    if (allocation.size_bytes >= bootstrap.size() - bootstrap_used) return nullptr;
    void* block = &bootstrap[bootstrap_used];
    bootstrap_used += align_up(allocation.size_bytes + 1, kMallocAlignment);
    return block;
  }
  if (allocation.zeroed) return next.calloc(1, allocation.size_bytes);
  // Some allocators align a block less than kMallocAlignment when it is smaller than that.
  const bool plain =
      allocation.alignment_bytes <= kMallocAlignment && allocation.size_bytes >= allocation.alignment_bytes;
  if (plain || !allocation.names_alignment || allocation.alignment_bytes < sizeof(void*))
    return next.malloc(allocation.size_bytes);
  void* block = nullptr;
  return next.posix_memalign(&block, allocation.alignment_bytes, allocation.size_bytes) == 0 ? block : nullptr;
}

const void* platform_malloc() { return resolved() ? reinterpret_cast<const void*>(next.malloc) : nullptr; }

void* platform_reallocate(void* block, std::size_t size_bytes) {
  return in_bootstrap(block) || !resolved() ? nullptr : next.realloc(block, size_bytes);
}

void platform_free(void* block) {
  if (!in_bootstrap(block) && resolved()) next.free(block);
}

std::size_t platform_usable_size(void* block) {
  return in_bootstrap(block) || !resolved() ? 0 : next.usable_size(block);
}

std::size_t library_at(const void* address) {
  struct Search {
    std::uintptr_t address;
    std::size_t passed;
  } search{address_of(address), 0};
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* context) {
        auto& state = *static_cast<Search*>(context);
        for (std::size_t i = 0; i < library->dlpi_phnum; ++i) {
          const auto& segment = library->dlpi_phdr[i];
          if (segment.p_type == PT_LOAD && state.address - library->dlpi_addr - segment.p_vaddr < segment.p_memsz)
            return 1;
        }
        ++state.passed;
        return 0;
      },
      &search);
  return search.passed;
}

void* map_pages(std::size_t size_bytes) {
  void* pages = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return pages == MAP_FAILED ? nullptr : pages;
}

void unmap_pages(void* pages, std::size_t size_bytes) { munmap(pages, size_bytes); }

void advise(std::uintptr_t address, std::size_t size_bytes, int advice) {
  madvise(bytes_at(address), size_bytes, advice);
}

std::size_t system_page_bytes() { return static_cast<std::size_t>(getpagesize()); }

bool read_small_file(const char* path, std::span<char> into) {
  const NoCancellation uninterrupted;
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  const ssize_t count = TEMP_FAILURE_RETRY(read(file, into.data(), into.size() - 1));
  close(file);
  into[count > 0 ? static_cast<std::size_t>(count) : 0] = 0;
  return count > 0;
}

PatientLock::PatientLock(pthread_mutex_t& mutex) {
  constexpr int kPatienceSeconds = 10;
  timespec deadline{};
  if (clock_gettime(CLOCK_REALTIME, &deadline) == 0) deadline.tv_sec += kPatienceSeconds;
  if (pthread_mutex_timedlock(&mutex, &deadline) == 0) held_ = &mutex;
}

PatientLock::~PatientLock() {
  if (held_ != nullptr) pthread_mutex_unlock(held_);
}

}  // namespace memprobe::guard
