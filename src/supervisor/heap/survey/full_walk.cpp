#include "supervisor/heap/survey/full_walk.h"

namespace memprobe::heap {
namespace {

/// The ends of large blocks that hold no objects, by their starts. Reading those would take most of the time.
class SkippedBlocks {
 public:
  void add(Extent block) {
    if (block.size < CachedMemory::kPageBytes) return;
    Address& end = ends_[block.begin];
    end = std::max(end, block.end());
  }

  /// The first stretch of the extent that lies in none.
  Extent first_gap_in(Extent extent) {
    Address begin = std::max(extent.begin, skipped_to_);
    for (; !ends_.empty() && ends_.begin()->first <= begin; ends_.erase(ends_.begin()))
      begin = skipped_to_ = std::max(begin, ends_.begin()->second);
    const Address end = std::min(extent.end(), ends_.empty() ? UINT64_MAX : ends_.begin()->first);
    return {begin, end > begin ? end - begin : 0};
  }

 private:
  std::map<Address, Address> ends_;
  Address skipped_to_ = 0;
};

}  // namespace

FullWalk::FullWalk(const MemoryImage& image, const PythonPlace& place, const Pace& pace, std::size_t cache_bytes,
                   const OwnPackages& own_packages)
    : memory(image, cache_bytes),
      python(memory, place),
      torch(python, [](Address) { return true; }),
      pages(image),
      chunks(memory, pages),
      sizes(memory, pages, chunks),
      torn_reads(python),
      graph(heap(), sizes, pace,
            {.ignores_borrowers = true,
             .takes_exceptions_last = true,
             .reads_ahead = true,
             .has_changed = std::bind_front(&TornReads::has_changed, &torn_reads)}),
      variables(python, graph, own_packages),
      paths(heap(), graph, variables) {}

void FullWalk::walk_the_rest() {
  constexpr std::uint64_t kStretchBytes = 256 << 10;
  constexpr Address kAlignment = 16;
  chunks.read_heaps([this] { graph.count_work(); });
  sizes.add_pointees();
  SkippedBlocks skipped;
  for (const Extent chunk : chunks.large_free_chunks()) skipped.add(chunk);
  for (const Piece& piece : sizes.pieces()) skipped.add(piece.device == 0 ? piece.extent : Extent());
  const auto add_storage = [&](Address storage) {
    graph.add_unreached(storage, ObjectKind::storage);
    skipped.add(torch.host_data_of_storage(storage));
  };
  for (Extent rest : pages.heap_places()) {
    for (Extent gap = skipped.first_gap_in(rest); gap.size != 0 && !graph.was_stopped();
         gap = skipped.first_gap_in(rest)) {
      const Address first = (gap.begin + kAlignment - 1) / kAlignment * kAlignment;
      const Address end = std::min(gap.end(), first + kStretchBytes);
      memory.load_all({gap.begin, end - gap.begin});
      graph.add_unreached_in({first, end - std::min(first, end)});
      for (Address at = first; at < end; at += kAlignment) {
        if (may_be_pointer(memory.read(at)) && torch.is_live_storage(at)) add_storage(at);
        if (at % CachedMemory::kPageBytes == 0) graph.count_work();
      }
      rest = {end, rest.end() - end};
    }
  }
  graph.walk_up_to(Tier::unreached);
  sizes.add_pointees();
}

}  // namespace memprobe::heap
