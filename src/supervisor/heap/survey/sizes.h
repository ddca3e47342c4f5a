#pragma once

// How much memory each walked object has, in a process that keeps no list of its blocks.

#include <deque>

#include "supervisor/heap/survey/malloc_chunks.h"

namespace memprobe::heap {

/// A storage, an array's data, or another large block.
struct Piece {
  static constexpr std::uint32_t kNoPiece = UINT32_MAX;

  Extent extent;
  std::uint32_t object = kNoObject;
  Content content = Content::objects;
  std::uint16_t device = 0;  ///< as in Owned, but 0 for every tensor in host memory
  // The rest is set by `settle`.
  std::uint32_t outer = kNoPiece;  ///< the piece that it lies in
  bool is_duplicate = false;       ///< of that
  HeldAmount amount;               ///< without that of the pieces that lie in it
};

class Sizes final : public Claims {
 public:
  Sizes(CachedMemory& memory, const Pages& pages, const MallocChunks& chunks)
      : memory_(memory), pages_(pages), chunks_(chunks) {}

  void add(std::uint32_t object, const Owned& owned) override;
  bool takes_leaf(std::uint32_t referrer, Extent leaf, std::int32_t references) override;

  /// Adds the large blocks that objects of unknown types point to, once malloc's heaps have been read.
  void add_pointees();
  /// Puts the pieces in order, and gives each byte to the smallest that has it. Nothing may be added afterwards.
  void settle(const ObjectGraph& graph);

  /// Of the object itself, its small tables, and the strings and numbers that only it refers to.
  [[nodiscard]] std::uint64_t small_bytes_of(std::uint32_t object) const;
  [[nodiscard]] const std::deque<Piece>& pieces() const { return pieces_; }
  [[nodiscard]] std::int64_t bytes_so_far() const { return bytes_so_far_; }

 private:
  struct Use {
    Extent extent;
    std::uint32_t object = kNoObject;
  };

  void add_piece(Piece piece);
  void add_use(const Use& use);

  CachedMemory& memory_;
  const Pages& pages_;
  const MallocChunks& chunks_;
  std::deque<std::uint32_t> units_;  ///< of 16 bytes, by the object's number
  std::deque<Piece> pieces_;
  std::deque<Use> uses_;
  std::deque<std::pair<Address, std::uint32_t>> pointees_;  ///< each with its object
  std::int64_t bytes_so_far_ = 0;
};

}  // namespace memprobe::heap
