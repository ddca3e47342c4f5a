#pragma once

// The blocks that a walk asks about, and which objects have them.

#include <bitset>
#include <deque>
#include <memory>

#include "supervisor/heap/claims.h"

namespace memprobe::heap {

struct Block {
  Extent extent;
  bool is_tensor = false;
  /// Python keeps objects in it. Those are sampled: one that covers a mark stands for the bytes up to the next.
  bool is_pool = false;
  bool is_on_device = false;
  bool is_handle = false;  ///< its address only names it, and others may lie within its size
};

inline constexpr std::uint64_t kBytesPerMark = 4096;

struct Claim {
  std::uint32_t block = 0;
  std::uint32_t object = 0;
  std::uint64_t bytes : 63 = 0;  ///< that the object uses, or in a pool stands for
  std::uint64_t is_data : 1 = 0;
};

class BlockClaims final : public Claims {
 public:
  /// They are in the order of their addresses.
  explicit BlockClaims(std::vector<Block> blocks);

  void add(std::uint32_t object, const Owned& owned) override;
  bool takes_leaf(std::uint32_t /*referrer*/, Extent leaf, std::int32_t /*references*/) override {
    return !may_matter(leaf);
  }

  [[nodiscard]] const std::vector<Block>& blocks() const { return blocks_; }
  [[nodiscard]] const std::deque<Claim>& claims() const { return claims_; }

 private:
  static constexpr unsigned kFilterBits = 20;

  /// False for nearly all memory that stands for no such bytes.
  [[nodiscard]] bool may_matter(Extent extent) const;
  static std::size_t filter_bit(Address address) { return address * 0x9e3779b97f4a7c15 >> (64 - kFilterBits); }

  std::vector<Block> blocks_;
  std::unique_ptr<std::bitset<std::size_t{1} << kFilterBits>> starts_;
  bool has_pools_ = false;
  std::deque<Claim> claims_;
};

}  // namespace memprobe::heap
