#include "supervisor/heap/survey/sizes.h"

#include "common/layouts/torch_layout.h"

namespace memprobe::heap {
namespace {

/// Python's allocator and malloc both round up to this.
constexpr std::uint64_t kUnitBytes = 16;
/// A larger storage is one whose size was misread, or is symbolic.
constexpr std::uint64_t kMostDeviceBytes = std::uint64_t{1} << 42U;

}  // namespace

void Sizes::add(std::uint32_t object, const Owned& owned) {
  const Extent extent = owned.extent;
  if (object == kNoObject || extent.begin == 0) return;
  switch (owned.form) {
    case Owned::data: return uses_.push_back({extent, object});
    case Owned::storage: return add_piece({extent, object, Content::tensors, owned.device});
    case Owned::array: return add_piece({extent, object, Content::arrays});
    case Owned::pointee:
      return chunks_.may_be_large_block(extent.begin) ? pointees_.push_back({extent.begin, object}) : void();
    case Owned::table: break;
  }
  if (extent.size >= kLargeBlockBytes) return add_piece({extent, object});
  if (units_.size() <= object) units_.resize(object + 1);
  units_[object] += static_cast<std::uint32_t>((extent.size + kUnitBytes - 1) / kUnitBytes);
  bytes_so_far_ += static_cast<std::int64_t>(extent.size);
}

void Sizes::add_piece(Piece piece) {
  const unsigned type = piece.device & UINT8_MAX;
  if (piece.extent.size == 0 || piece.extent.size > kMostDeviceBytes || type == torch_layout::kMetaDevice ||
      type > torch_layout::kMostDeviceType)
    return;
  if (type == 0 && !memory_.is_newly_mapped(piece.extent)) piece.extent = pages_.mapped_part_of(piece.extent);
  if (type == 0) piece.device = 0;
  if (piece.extent.size == 0) return;
  pieces_.push_back(piece);
  bytes_so_far_ += static_cast<std::int64_t>(piece.extent.size);
}

void Sizes::add_pointees() {
  for (const auto& [address, object] : std::exchange(pointees_, {}))
    add_piece({{address, chunks_.large_block_at(address)}, object});
}

/// A small one with many referrers, such as a name, is nobody's.
bool Sizes::takes_leaf(std::uint32_t referrer, Extent leaf, std::int32_t references) {
  constexpr std::int32_t kManyReferences = 64;
  constexpr std::uint64_t kMostNameBytes = 256;
  if (references >= kManyReferences && leaf.size <= kMostNameBytes) return true;
  if (references > 1 || leaf.size >= kLargeBlockBytes) return false;
  add(referrer, {leaf});
  return true;
}

std::uint64_t Sizes::small_bytes_of(std::uint32_t object) const {
  return object < units_.size() ? kUnitBytes * units_[object] : 0;
}

void Sizes::add_use(const Use& use) {
  const auto after =
      std::ranges::upper_bound(pieces_, use.extent.begin, {}, [](auto& one) { return one.extent.begin; });
  auto number = static_cast<std::uint32_t>(after - pieces_.begin() - 1);
  while (number != Piece::kNoPiece && (pieces_[number].is_duplicate || !pieces_[number].extent.holds(use.extent.begin)))
    number = pieces_[number].outer;
  if (number != Piece::kNoPiece)
    pieces_[number].amount.used_bytes +=
        static_cast<std::int64_t>(std::min(use.extent.size, pieces_[number].extent.size));
}

/// Only on the host is an address known to be more than a handle.
void Sizes::settle(const ObjectGraph& graph) {
  std::ranges::sort(pieces_, {}, [](const Piece& one) {
    return std::tuple(one.extent.begin, one.device, ~one.extent.size, one.object);
  });
  std::uint32_t outer = Piece::kNoPiece;
  for (std::uint32_t number = 0; number < pieces_.size(); ++number) {
    Piece& piece = pieces_[number];
    if (piece.device != 0) {
      const Piece* before = number != 0 ? &pieces_[number - 1] : nullptr;
      piece.is_duplicate =
          before != nullptr && before->extent.begin == piece.extent.begin && before->device == piece.device;
      if (piece.is_duplicate) piece.outer = number - 1;
      if (!piece.is_duplicate) piece.amount = {.bytes = static_cast<std::int64_t>(piece.extent.size), .count = 1};
      continue;
    }
    while (outer != Piece::kNoPiece && pieces_[outer].extent.end() < piece.extent.end()) {
      // Of two that only overlap, the later one keeps what they share.
      Piece& earlier = pieces_[outer];
      if (earlier.extent.end() > piece.extent.begin && earlier.outer == Piece::kNoPiece)
        earlier.amount.add(pages_.amount_in({piece.extent.begin, earlier.extent.end() - piece.extent.begin}), -1);
      outer = earlier.outer;
    }
    piece.outer = outer;
    piece.is_duplicate = outer != Piece::kNoPiece && pieces_[outer].extent.size == piece.extent.size;
    if (piece.is_duplicate) continue;
    piece.amount = pages_.amount_in(piece.extent);
    if (outer != Piece::kNoPiece) {
      pieces_[outer].amount.add(piece.amount, -1);
      pieces_[outer].amount.used_bytes += piece.amount.bytes;
    }
    piece.amount.count = piece.content != Content::objects ? 1 : 0;
    outer = number;
  }
  for (const Use& use : uses_) {
    if (graph.objects()[use.object].is_used) add_use(use);
  }
}

}  // namespace memprobe::heap
