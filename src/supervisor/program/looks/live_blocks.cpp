#include "supervisor/program/looks/live_blocks.h"

#include <algorithm>
#include <cstring>

namespace memprobe {
namespace {

constexpr std::uint64_t kMostCells = 1 << 24;
constexpr std::uint64_t kMostCellBytes = 256;
constexpr std::uint64_t kCellsPerRead = 2048;
/// No block is larger, so that no sum of them overflows.
constexpr std::uint64_t kMostBlockBytes = std::uint64_t{1} << 42U;

bool is_sound(const LiveBlock& block) {
  return block.address >> 48U == 0 && block.size - 1 < kMostBlockBytes &&
         static_cast<std::uint64_t>(block.bytes) < kMostBlockBytes && block.role <= Role::other &&
         block.kind <= BlockKind::device_tensor;
}

bool read_table(const heap::MemoryImage& image, const BlockTable& table, std::vector<LiveBlock>& blocks) {
  if (table.count == 0) return true;
  if (table.count > kMostCells || table.cell_bytes > kMostCellBytes || table.cell_bytes < 8 + sizeof(LiveBlock))
    return false;
  std::vector<std::byte> bytes;
  for (std::uint64_t first = 0; first < table.count; first += kCellsPerRead) {
    bytes.resize(std::min(kCellsPerRead, table.count - first) * table.cell_bytes);
    if (!image.read(table.cells + first * table.cell_bytes, bytes)) return false;
    for (std::size_t at = 0; at < bytes.size(); at += table.cell_bytes) {
      std::uint64_t key = 0;
      LiveBlock block;
      std::memcpy(&key, &bytes[at], sizeof key);
      std::memcpy(&block, &bytes[at + sizeof key], sizeof block);
      if (key != 0 && is_sound(block)) blocks.push_back(block);
    }
  }
  return true;
}

}  // namespace

/// A table that grows is moved, and is then read again. An entry that moves within its table may be seen twice.
std::vector<LiveBlock> read_live_blocks(const heap::MemoryImage& image, std::uint64_t tables) {
  constexpr int kMostReadings = 8;
  std::vector<LiveBlock> blocks;
  for (int count = 0; count < kMostReadings; ++count, blocks.clear()) {
    BlockTables own;
    if (image.read(tables, std::as_writable_bytes(std::span(&own, 1))) && read_table(image, own.samples, blocks) &&
        read_table(image, own.mappings, blocks))
      break;
  }
  std::ranges::sort(blocks, {}, &LiveBlock::address);
  const auto is_same = [](const LiveBlock& one, const LiveBlock& other) { return one.address == other.address; };
  blocks.erase(std::unique(blocks.begin(), blocks.end(), is_same), blocks.end());
  return blocks;
}

const LiveBlock* block_around(const std::vector<LiveBlock>& blocks, std::uint64_t address) {
  const auto after = std::ranges::upper_bound(blocks, address, {}, &LiveBlock::address);
  return after != blocks.begin() && address - std::prev(after)->address < std::prev(after)->size ? &*std::prev(after)
                                                                                                 : nullptr;
}

}  // namespace memprobe
