#include "in_process/program/holders/live_blocks.h"

#include "in_process/guard/signals.h"
#include "in_process/program/holders/object_graph.h"
#include "in_process/program/holders/page_vector.h"
#include "in_process/program/holders/python_objects.h"
#include "in_process/program/holders/torch_objects.h"
#include "in_process/program/memory/counting.h"
#include "in_process/program/memory/mapped_bytes.h"
#include "in_process/program/memory/roles.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

constexpr std::size_t kMostFieldBytes = 1024;
/// An object in an arena stands for this many bytes if it covers a mark, which is as far from the next. They lie off
/// the pages' starts, where Python keeps its books.
constexpr std::uintptr_t kBytesPerMark = 4096;
constexpr std::uintptr_t kFirstMark = 2048;

/// By their addresses.
constinit PageVector<LiveBlock> live_blocks;
/// One for each of those, and then the objects in arenas.
constinit PageVector<HeldBlock> held_blocks;

bool covers_mark(AddressRange extent) {
  return align_up(extent.begin - kFirstMark, kBytesPerMark) + kFirstMark < extent.end;
}

const LiveBlock* live_block_around(std::uintptr_t address) {
  const LiveBlock* block =
      std::ranges::partition_point(live_blocks, [&](const LiveBlock& one) { return one.range.end <= address; });
  return block != live_blocks.end() && block->range.holds(address) ? block : nullptr;
}

/// `used_bytes` is negative for all of the block.
void hold(std::uintptr_t address, std::uint32_t number, std::int64_t used_bytes = -1) {
  const LiveBlock* block = live_block_around(address);
  if (block == nullptr || block->is_arena) return;
  HeldBlock& held = held_blocks[static_cast<std::size_t>(block - live_blocks.begin())];
  const WalkedObject& object = walked_objects()[number];
  if (held.holder == kNoObject || (held.through == kGarbage && object.through != kGarbage)) held.holder = number;
  held.through &= object.through;
  if (object.owner != kAnyOwner && object.owner != held.owner)
    held.owner = held.owner == kAnyOwner ? object.owner : kNoObject;
  held.used_bytes += used_bytes < 0 ? static_cast<std::int64_t>(block->range.size()) : used_bytes;
}

/// Such as the items of a list, and the edges of a node.
void hold_what_fields_point_to(AddressRange fields, std::uint32_t number) {
  for (std::uintptr_t at = fields.begin; at + 8 <= std::min(fields.end, fields.begin + kMostFieldBytes); at += 8) {
    const std::uintptr_t pointer = field(at, 0);
    const LiveBlock* block =
        may_be_pointer(pointer) && may_be_sampled(bytes_at(pointer)) ? live_block_around(pointer) : nullptr;
    if (block != nullptr && block->range.begin == pointer && block->role == Role::other) hold(pointer, number);
  }
}

void hold_python_object(const WalkedObject& object, std::uint32_t number) {
  const AddressRange extent = extent_of(object.address);
  if (may_be_sampled(bytes_at(extent.begin))) hold(object.address, number);
  if (const LiveBlock* arena = covers_mark(extent) ? live_block_around(object.address) : nullptr;
      arena != nullptr && arena->is_arena)
    held_blocks.push_back(
        {{extent, kBytesPerMark, arena->site, true, Role::other}, kBytesPerMark, number, object.owner, object.through});
  if (object.kind == ObjectKind::array) {
    const ArrayData array = data_of_array(object.address);
    hold(array.data, number, object.is_used ? array.bytes : 0);
    hold(field(object.address, 32), number);  // its shape
  } else if (object.kind != ObjectKind::atom) {
    hold_what_fields_point_to({object.address + 16, object.address + fixed_bytes_of(object.address)}, number);
  }
}

void hold_blocks_of(const WalkedObject& object, std::uint32_t number) {
  if (is_pythons(object.kind)) return hold_python_object(object, number);
  if (object.kind == ObjectKind::variable) return;
  hold(object.address, number);
  hold_what_fields_point_to({object.address, object.address + known_bytes_of(object.address, object.kind)}, number);
  if (object.kind == ObjectKind::tensor)
    hold(block_of_tensor(object.address), number, object.is_used ? bytes_of_tensor(object.address) : 0);
  if (object.kind == ObjectKind::storage) hold(block_of_storage(object.address), number, object.is_used ? -1 : 0);
}

}  // namespace

HoldingKind HeldBlock::kind() const {
  if (holder == kNoObject) return HoldingKind::native;
  if (through == kGarbage) return HoldingKind::cycle;
  if ((through & kThroughException) != 0) return HoldingKind::traceback;
  if ((through & kThroughGraph) != 0) return HoldingKind::graph;
  return 2 * used_bytes <= static_cast<std::int64_t>(block.range.size()) ? HoldingKind::view : HoldingKind::plain;
}

void visit_live_blocks(void (*visit)(const LiveBlock&)) {
  static void (*visitor)(const LiveBlock&) = nullptr;
  visitor = visit;
  for (const auto visit_all : {visit_sampled_blocks, visit_counted_mappings})
    visit_all([](const LiveBlock& block) { block.site != nullptr&& block.bytes > 0 ? visitor(block) : void(); });
}

bool copy_live_blocks(bool (*is_wanted)(const LiveBlock&)) {
  static bool (*filter)(const LiveBlock&) = nullptr;
  filter = is_wanted;
  visit_live_blocks([](const LiveBlock& block) {
    if (filter(block)) live_blocks.push_back(block);
  });
  std::ranges::sort(live_blocks, {}, [](const LiveBlock& one) { return one.range.begin; });
  return !live_blocks.ran_out();
}

bool may_be_sampled_object(std::uintptr_t object) {
  return covers_mark(extent_of(object)) || may_be_sampled(bytes_at(object));
}

bool may_be_saved(std::uintptr_t block) {
  const LiveBlock* known = live_block_around(block);
  return known == nullptr || known->role != Role::tensors || !may_be_sampled(bytes_at(block)) ||
         !has_seen(Role::activations);
}

std::span<HeldBlock> find_holders_of_blocks() {
  held_blocks.clear();
  for (const LiveBlock& block : live_blocks) {
    if (!held_blocks.push_back({.block = block, .owner = kAnyOwner, .through = kGarbage})) return {};
  }
  const std::span<const WalkedObject> objects_seen = walked_objects();
  for (std::uint32_t number = 1; number < objects_seen.size(); ++number) {
    if (objects_seen[number].is_expanded) faults([&] { hold_blocks_of(objects_seen[number], number); });
  }
  return {held_blocks.begin(), held_blocks.end()};
}

void forget_live_blocks() {
  live_blocks.clear();
  held_blocks.clear();
}

}  // namespace memprobe::guard
