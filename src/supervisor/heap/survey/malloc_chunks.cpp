#include "supervisor/heap/survey/malloc_chunks.h"

namespace memprobe::heap {
namespace {

// A chunk starts with the size of the one before it, if that is free, and then has its own size and three flags.
constexpr std::uint64_t kChunkHeaderBytes = 16;
constexpr std::uint64_t kLeastChunkBytes = 32;
enum ChunkFlag : std::uint8_t { follows_used = 1, is_mapped_alone = 2, all_flags = 7 };

/// A thread's heap is aligned to this. It starts with its arena's address, the heap before it, and its size.
constexpr std::uint64_t kThreadHeapAlignment = 64 << 20;
/// The first heap of an arena has the arena itself before its chunks, in this many bytes from glibc 2.27 on.
constexpr std::uint64_t kArenaBytes = 2208;

/// The chunks of the heap that starts there, if it is a thread's.
Extent thread_heap_at(CachedMemory& memory, Address start) {
  const Address arena = memory.read(start);
  const std::uint64_t bytes = memory.read(start + 16);
  const std::uint64_t header_bytes = arena % kThreadHeapAlignment;
  if (start % kThreadHeapAlignment != 0 || !may_be_pointer(arena) || header_bytes > 64 || bytes > kThreadHeapAlignment)
    return {};
  const std::uint64_t before = header_bytes + (arena - header_bytes == start ? kArenaBytes : 0);
  return bytes > before ? Extent{start + before, bytes - before} : Extent();
}

}  // namespace

void MallocChunks::read_heaps(const std::function<void()>& count_work) {
  const auto is_heap = [](const Region& one) { return one.backing == Backing::anonymous && one.is_writable; };
  Address read_to = 0;
  for (const Region& region : pages_.regions()) {
    if (!is_heap(region) || region.begin < read_to || pages_.resident_bytes_in({region.begin, 1}) == 0) continue;
    Extent heap = thread_heap_at(memory_, region.begin);
    if (heap.size == 0 && memory_.read(region.begin) == 0 && memory_.read(region.begin + 8) % 16 == follows_used) {
      // The kernel may list the main heap in several parts.
      heap = region;
      for (const Region& next : from_address(pages_.regions(), region.end())) {
        if (next.begin != heap.end() || !is_heap(next) || next.file != region.file) break;
        heap.size += next.size;
      }
    }
    read_to = heap.end();
    read_heap(heap, count_work);
  }
}

/// The process may change a header as it is read. What follows one that makes no sense stays unknown.
void MallocChunks::read_heap(Extent heap, const std::function<void()>& count_work) {
  for (Address at = heap.begin; at + kLeastChunkBytes <= heap.end(); count_work()) {
    const std::uint64_t header = memory_.read(at + 8);
    const Extent chunk{at, header & ~std::uint64_t{all_flags}};
    if (chunk.size < kLeastChunkBytes || chunk.size % 16 != 0 || chunk.size > heap.end() - at ||
        (header & is_mapped_alone) != 0)
      return;
    if (chunk.end() == heap.end()) return add_free(chunk);
    if ((memory_.read(chunk.end() + 8) & follows_used) == 0) {
      if (memory_.read(chunk.end()) != chunk.size) return;
      add_free(chunk);
    } else if (chunk.size >= kLargeBlockBytes) {
      large_used_.push_back({at + kChunkHeaderBytes, chunk.size - kChunkHeaderBytes});
    }
    at = chunk.end();
  }
}

void MallocChunks::add_free(Extent chunk) {
  resident_free_bytes_ += pages_.resident_bytes_in(chunk);
  if (chunk.size >= kLargeBlockBytes) large_free_.push_back(chunk);
}

bool MallocChunks::may_be_large_block(Address address) const {
  const Region* region = address % kChunkHeaderBytes == 0 ? extent_at(pages_.regions(), address) : nullptr;
  return region != nullptr && region->backing == Backing::anonymous;
}

std::uint64_t MallocChunks::large_block_at(Address address) const {
  if (const Extent* block = extent_at(large_used_, address)) return block->begin == address ? block->size : 0;
  const Address chunk = address - kChunkHeaderBytes;
  if (chunk % CachedMemory::kPageBytes != 0 || pages_.resident_bytes_in({chunk, 1}) == 0 || memory_.read(chunk) != 0)
    return 0;
  const std::uint64_t bytes = memory_.read(chunk + 8) - is_mapped_alone;
  const bool fits = bytes % CachedMemory::kPageBytes == 0 && bytes >= kLargeBlockBytes &&
                    pages_.mapped_part_of({chunk, bytes}).size == bytes;
  return fits ? bytes - kChunkHeaderBytes : 0;
}

}  // namespace memprobe::heap
