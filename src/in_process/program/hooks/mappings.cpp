// The calls that map memory. Under `--leaks` they are counted. Otherwise what they unmap is kept closed, and given back
// before any call that could tell the difference.

#include "in_process/program/hooks/mappings.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>

#include "in_process/program/counting/mapped_bytes.h"
#include "in_process/program/faults/crashes.h"
#include "in_process/program/faults/unmapped.h"
#include "in_process/program/runtime/next.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

AddressRange pages_at(const void* address, std::size_t bytes) {
  return {address_of(address), address_of(address) + align_up(bytes, system_page_bytes())};
}

/// An allocator maps memory before dlsym can be used, and until then the system is called directly.
template <typename Function, typename... Arguments>
auto call_next(Function NextFunctions::*function, long number, Arguments... arguments) {
  using Result = decltype((next().*function)(arguments...));
  if (next_functions) return (next().*function)(arguments...);
  return (Result)syscall(number, arguments...);  // a pointer or an int
}

template <typename Map>
void* map_with_room(Map map) {
  void* pages = map();
  return pages == MAP_FAILED && errno == ENOMEM && give_back_all() ? map() : pages;
}

bool should_close(const void* address, const void* caller) {
  return closes_unmapped_ranges() && !program_heap.has_guard_pages(address) &&
         library_of(caller).role != LibraryRole::memprobe;
}

void before_locking(const void* address, std::size_t bytes) {
  give_back(pages_at(address, bytes));
  if (program_heap.has_guard_pages(address)) program_heap.expect_locked_pages();
}

bool counts_for(const void* caller) {
  return counts_bytes() && !in_allocator && counts_mappings_of(library_of(caller));
}

/// These wrap a call, which each is given, in its counting.
template <typename Call>
void* map_counted(void* address, std::size_t bytes, const MapRequest& request, const void* caller, Call call) {
  if (!counts_for(caller)) return call();
  if ((request.flags & MAP_FIXED) != 0) count_unmapped(pages_at(address, bytes));
  void* pages = call();
  if (pages != MAP_FAILED) count_new_mapping(pages_at(pages, bytes), request, library_of(caller));
  return pages;
}

template <typename Call>
void* remap_counted(AddressRange old, std::size_t new_bytes, const void* caller, Call call) {
  const std::optional<Mapped> use = counts_for(caller) ? count_unmapped(old) : std::nullopt;
  void* pages = call();
  if (use) count_remapped(pages == MAP_FAILED ? old : pages_at(pages, new_bytes), *use);
  return pages;
}

void count_advice(AddressRange pages, long advice, const void* caller) {
  if ((advice == MADV_DONTNEED || advice == MADV_REMOVE) && counts_for(caller)) count_discarded(pages);
}

}  // namespace

long counted_syscall(long number, long first, long second, long third, long fourth, long fifth, long sixth) {
  const auto call = [&] { return next().syscall(number, first, second, third, fourth, fifth, sixth); };
  const auto map = [&] { return reinterpret_cast<void*>(call()); };
  const void* caller = __builtin_return_address(0);
  auto* address = reinterpret_cast<void*>(first);
  const auto bytes = static_cast<std::size_t>(second);
  if (number == SYS_mmap) {
    return reinterpret_cast<long>(map_counted(
        address, bytes, {static_cast<int>(third), static_cast<int>(fourth), static_cast<int>(fifth)}, caller, map));
  }
  if (number == SYS_mremap)
    return reinterpret_cast<long>(
        remap_counted(pages_at(address, bytes), static_cast<std::size_t>(third), caller, map));
  if (number == SYS_munmap && counts_for(caller)) count_unmapped(pages_at(address, bytes));
  if (number == SYS_madvise) count_advice(pages_at(address, bytes), static_cast<int>(third), caller);
  return call();
}

#pragma GCC visibility push(default)

extern "C" void* mmap(void* address, std::size_t bytes, int protection, int flags, int fd, off_t offset) noexcept {
  ++mapping_calls;
  if (address != nullptr) give_back(pages_at(address, bytes));
  const void* caller = __builtin_return_address(0);
  void* pages = map_counted(address, bytes, {protection, flags, fd}, caller, [&] {
    return map_with_room(
        [&] { return call_next(&NextFunctions::mmap, SYS_mmap, address, bytes, protection, flags, fd, offset); });
  });
  if (pages == MAP_FAILED) return pages;
  if (closes_unmapped_ranges()) note_mapping(pages_at(pages, bytes), flags, library_of(caller));
  return pages;
}

extern "C" [[gnu::alias("mmap")]] void* mmap64(void*, std::size_t, int, int, int, off64_t) noexcept;

extern "C" int munmap(void* address, std::size_t bytes) noexcept {
  const AddressRange pages = pages_at(address, bytes);
  if (counts_for(__builtin_return_address(0))) count_unmapped(pages);
  give_back(pages);
  const int result = call_next(&NextFunctions::munmap, SYS_munmap, address, bytes);
  if (result == 0 && should_close(address, __builtin_return_address(0))) keep_closed(pages);
  return result;
}

// NOLINTNEXTLINE(cert-dcl50-cpp): the C library declares it so
extern "C" void* mremap(void* address, std::size_t bytes, std::size_t new_bytes, int flags, ...) noexcept {
  va_list more;
  va_start(more, flags);
  void* wanted = (flags & ~MREMAP_MAYMOVE) != 0 ? va_arg(more, void*) : nullptr;
  va_end(more);
  const AddressRange old = pages_at(address, bytes);
  give_back(pages_at(address, std::max(bytes, new_bytes)));
  if (wanted != nullptr) give_back(pages_at(wanted, new_bytes));
  void* pages = remap_counted(old, new_bytes, __builtin_return_address(0), [&] {
    return map_with_room(
        [&] { return call_next(&NextFunctions::mremap, SYS_mremap, address, bytes, new_bytes, flags, wanted); });
  });
  const AddressRange now = pages == MAP_FAILED ? old : pages_at(pages, new_bytes);
  if (should_close(address, __builtin_return_address(0)))
    keep_closed({now.begin == old.begin ? now.end : old.begin, old.end});
  return pages;
}

extern "C" void* shmat(int segment, const void* address, int flags) noexcept {
  if (address != nullptr) give_back({align_down(address_of(address), static_cast<std::size_t>(SHMLBA)), UINTPTR_MAX});
  void* pages = map_with_room([&] { return next().shmat(segment, address, flags); });
  const void* caller = __builtin_return_address(0);
  const SavedErrno saved_errno;
  if (shmid_ds about{}; pages != MAP_FAILED && counts_for(caller) && shmctl(segment, IPC_STAT, &about) == 0)
    count_new_mapping(pages_at(pages, about.shm_segsz), {PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS}, library_of(caller));
  return pages;
}

extern "C" int shmdt(const void* address) noexcept {
  if (counts_for(__builtin_return_address(0))) count_detached(address_of(address));
  return next().shmdt(address);
}

extern "C" int mprotect(void* address, std::size_t bytes, int protection) noexcept {
  ++mapping_calls;
  give_back(pages_at(address, bytes));
  return call_next(&NextFunctions::mprotect, SYS_mprotect, address, bytes, protection);
}

extern "C" int madvise(void* address, std::size_t bytes, int advice) noexcept {
  give_back(pages_at(address, bytes));
  count_advice(pages_at(address, bytes), advice, __builtin_return_address(0));
  return call_next(&NextFunctions::madvise, SYS_madvise, address, bytes, advice);
}

extern "C" int msync(void* address, std::size_t bytes, int flags) {
  give_back(pages_at(address, bytes));
  return next().msync(address, bytes, flags);
}

extern "C" int mincore(void* address, std::size_t bytes, unsigned char* resident) noexcept {
  give_back(pages_at(address, bytes));
  return next().mincore(address, bytes, resident);
}

extern "C" int mlock(const void* address, std::size_t bytes) noexcept {
  before_locking(address, bytes);
  return next().mlock(address, bytes);
}

extern "C" int mlock2(const void* address, std::size_t bytes, unsigned flags) noexcept {
  before_locking(address, bytes);
  return next().mlock2(address, bytes, flags);
}

#pragma GCC visibility pop

}  // namespace memprobe::guard
