#include "supervisor/heap/blocks.h"

#include <algorithm>

namespace memprobe::heap {
namespace {

/// The marks lie off the pages' starts, where Python keeps its books.
std::uint64_t marks_in(Extent extent) {
  const auto marks_below = [](Address address) { return (address + kBytesPerMark / 2 - 1) / kBytesPerMark; };
  return extent.end() < extent.begin ? 0 : marks_below(extent.end()) - marks_below(extent.begin);
}

}  // namespace

BlockClaims::BlockClaims(std::vector<Block> blocks)
    : blocks_(std::move(blocks)), starts_(std::make_unique<decltype(starts_)::element_type>()) {
  for (const Block& block : blocks_) {
    has_pools_ = has_pools_ || block.is_pool;
    starts_->set(filter_bit(block.extent.begin));
  }
}

/// A large extent may start after a header in its block.
bool BlockClaims::may_matter(Extent extent) const {
  constexpr std::uint64_t kLargeBytes = 256;
  return extent.size >= kLargeBytes || starts_->test(filter_bit(extent.begin)) || (has_pools_ && marks_in(extent) != 0);
}

void BlockClaims::add(std::uint32_t object, const Owned& owned) {
  const Address address = owned.extent.begin;
  if (owned.form > Owned::pointee) return;
  if (owned.form != Owned::data && !may_matter(owned.extent)) return;
  const auto after =
      std::ranges::partition_point(blocks_, [&](const Block& one) { return one.extent.begin <= address; });
  if (after == blocks_.begin()) return;
  const auto block = std::prev(after);
  if (!block->extent.holds(address) || (block->is_on_device && owned.form != Owned::data) ||
      (block->is_handle && block->extent.begin != address))
    return;
  if (owned.form == Owned::pointee && (block->extent.begin != address || block->is_tensor)) return;
  const std::uint64_t size = std::min(owned.extent.size, block->extent.size);
  const bool is_data = owned.form == Owned::data && !block->is_pool;
  const std::uint64_t bytes =
      block->is_pool ? kBytesPerMark * marks_in({address, size}) : (is_data ? size : block->extent.size);
  if (bytes != 0 || is_data)
    claims_.push_back({static_cast<std::uint32_t>(block - blocks_.begin()), object, bytes & INT64_MAX, is_data});
}

}  // namespace memprobe::heap
