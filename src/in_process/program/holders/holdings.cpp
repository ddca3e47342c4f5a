#include "in_process/program/holders/holdings.h"

#include <tuple>
#include <utility>

#include "in_process/program/holders/live_blocks.h"
#include "in_process/program/holders/object_graph.h"
#include "in_process/program/holders/paths.h"
#include "in_process/program/holders/python_objects.h"
#include "in_process/program/holders/variables.h"
#include "in_process/program/memory/activity.h"
#include "in_process/program/memory/moments.h"
#include "in_process/program/runtime/libraries.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/python_frames.h"

namespace memprobe::guard {
namespace {

constexpr std::size_t kPathsPerHolding = 6;
constexpr std::size_t kMostIdleVariables = 8;
/// Smaller holdings, as a share of all that were asked about, get no paths.
constexpr std::int64_t kHoldingsWithPaths = 1024;
/// Only the fixed part of an object is seen in an arena, and not its tables or the gaps.
constexpr std::int64_t kArenaBytesPerSeenByte = 8;

struct SiteTally {
  std::int64_t bytes;
  std::int64_t explained_bytes;
  std::int64_t unfinished_bytes;  ///< that native code is known to be working on
  bool is_arenas;

  [[nodiscard]] double scale() const {
    const bool stands_for_all = is_arenas && kArenaBytesPerSeenByte * explained_bytes >= bytes && explained_bytes != 0;
    return stands_for_all ? static_cast<double>(bytes) / static_cast<double>(explained_bytes) : 1;
  }
  [[nodiscard]] std::int64_t unheld_bytes() const { return scale() != 1 ? 0 : bytes - explained_bytes; }
  [[nodiscard]] std::int64_t unexplained_bytes() const { return unheld_bytes() - unfinished_bytes; }
};

struct IdleCandidate {
  std::uint32_t variable;
  PyObject* arguments;
  FixedText<4096> file;
  FixedText<512> function;
  FixedText<256> name;
};

constinit PageVector<SiteTally> tallies;
/// The most that a site had before a walk over all objects: for growth, and for the peak.
constinit std::array<std::array<std::int64_t, 2>, kMaxCountedSites> unexplained_then{};
constinit std::array<IdleCandidate, kMostIdleVariables> idle_candidates{};

bool is_arena_itself(const HeldBlock& held) { return held.block.is_arena && held.holder == kNoObject; }

std::span<HeldBlock> tally_blocks(const WalkRequest& request) {
  const std::span<HeldBlock> blocks = find_holders_of_blocks();
  std::ranges::fill(tallies, SiteTally{});
  for (const HeldBlock& held : blocks) {
    SiteTally& tally = tallies[number_of(*held.block.site)];
    tally.is_arenas = held.block.is_arena;
    if (!held.block.is_arena || is_arena_itself(held)) tally.bytes += held.block.bytes;
    if (held.holder != kNoObject)
      tally.explained_bytes += held.block.bytes;
    else if (held.block.range.holds(address_of(request.new_block)) || is_backward_pass(held.block.site->python_stack))
      tally.unfinished_bytes += held.block.bytes;
  }
  return blocks;
}

/// Other blocks are mostly a library's own.
bool makes_tensors_or_objects(const CountedSite& site) {
  if (site.kind == BlockKind::tensor || site.kind == BlockKind::device_tensor) return true;
  for (const std::uintptr_t address : site.stack->taken()) {
    const LibraryRole role = library_of(bytes_at(address)).role;
    if (role == LibraryRole::interpreter || role == LibraryRole::numpy) return true;
    if (role != LibraryRole::memprobe && role != LibraryRole::libc && role != LibraryRole::support) break;
  }
  return false;
}

/// All of it, and what is new.
std::pair<std::int64_t, std::int64_t> unexplained_bytes(const WalkRequest& request) {
  std::pair<std::int64_t, std::int64_t> bytes;
  for (std::uint32_t site = 0; site < tallies.size(); ++site) {
    if (tallies[site].bytes == 0 || !(request.has_spare_time || makes_tensors_or_objects(counted_sites()[site])))
      continue;
    bytes.first += tallies[site].unexplained_bytes();
    bytes.second += std::max<std::int64_t>(
        tallies[site].unexplained_bytes() - unexplained_then[site][request.is_for_peak ? 1 : 0], 0);
  }
  return bytes;
}

void remember_unexplained_bytes(const WalkRequest& request) {
  for (std::uint32_t site = 0; site < tallies.size(); ++site) {
    std::int64_t& most = unexplained_then[site][request.is_for_peak ? 1 : 0];
    if (tallies[site].unexplained_bytes() > most) most = tallies[site].unexplained_bytes();
  }
}

/// Calls `visit` with each run of blocks that have the same key.
template <typename Key, typename Visit>
void for_each_group(std::span<HeldBlock> blocks, Key key_of, Visit visit) {
  std::ranges::sort(blocks, {}, [&](const HeldBlock& one) { return std::pair(key_of(one), one.block.range.begin); });
  while (!blocks.empty()) {
    std::size_t count = 0;
    std::int64_t bytes = 0;
    for (; count < blocks.size() && key_of(blocks[count]) == key_of(blocks[0]); ++count)
      bytes += blocks[count].block.bytes;
    visit(blocks.first(count), bytes);
    blocks = blocks.subspan(count);
  }
}

/// A block keeps its owner only if that holds enough to be worth asking about. Returns how many do.
std::size_t choose_idle_candidates(std::span<HeldBlock> blocks, std::int64_t least_bytes) {
  std::size_t count = 0;
  for (HeldBlock& held : blocks) held.owner = held.kind() == HoldingKind::plain ? held.owner : kNoObject;
  for_each_group(
      blocks, [](const HeldBlock& one) { return one.owner; },
      [&](std::span<HeldBlock> owned, std::int64_t bytes) {
        const std::uint32_t owner = owned[0].owner;
        if (owner == kNoObject) return;
        const ProgramVariable& variable = variable_numbered(walked_objects()[owner].address);
        if (bytes < least_bytes || variable.code == 0 || count == idle_candidates.size()) {
          for (HeldBlock& held : owned) held.owner = kNoObject;
          return;
        }
        IdleCandidate& candidate = idle_candidates[count++];
        candidate.variable = owner;
        candidate.arguments =
            object_api.build("(OOiO)", variable.code, variable.name, variable.offset, variable.globals);
        copy_as_utf8(variable.file, candidate.file);
        copy_as_utf8(variable.function, candidate.function);
        copy_as_utf8(variable.name, candidate.name);
      });
  return count;
}

void write_holding(std::span<const HeldBlock> blocks, std::int64_t bytes, bool with_paths, bool saw_all,
                   Message& message) {
  const SiteTally& tally = tallies[number_of(*blocks[0].block.site)];
  HoldingRecord record{.site = number_of(*blocks[0].block.site),
                       .kind = blocks[0].kind(),
                       .role = blocks[0].block.role,
                       .is_settled = saw_all || 10 * tally.unexplained_bytes() <= tally.bytes,
                       .variable = blocks[0].owner,
                       .site_bytes = tally.bytes,
                       .bytes = static_cast<std::int64_t>(static_cast<double>(bytes) * tally.scale())};
  if (record.kind == HoldingKind::native) record.bytes = saw_all ? std::min(bytes, tally.unheld_bytes()) : 0;
  for (const HeldBlock& held : blocks) {
    const std::int64_t stands_for =
        std::max<std::int64_t>(held.block.bytes / static_cast<std::int64_t>(held.block.range.size()), 1);
    record.blocks += stands_for;
    record.used_bytes += record.kind == HoldingKind::view ? stands_for * held.used_bytes : 0;
  }
  if (with_paths && record.kind != HoldingKind::native)
    record.paths = static_cast<std::uint8_t>(std::min(blocks.size(), kPathsPerHolding));
  message.add(record);
  // They are spread evenly over the bytes.
  const HeldBlock* held = blocks.data();
  for (std::int64_t path = 0, passed = 0; path < record.paths; ++path) {
    for (; 2 * record.paths * (passed + held->block.bytes) <= (2 * path + 1) * bytes; ++held)
      passed += held->block.bytes;
    write_path_to(held->holder, message);
  }
}

std::uint32_t write_holdings(std::span<HeldBlock> blocks, bool saw_all, Message& message) {
  std::int64_t all_bytes = 0;
  for (const SiteTally& tally : tallies) all_bytes += tally.bytes;
  std::uint32_t count = 0;
  const auto key_of = [](const HeldBlock& one) {
    return std::tuple(one.block.site, one.block.role, one.kind(), one.owner);
  };
  for_each_group(blocks, key_of, [&](std::span<const HeldBlock> alike, std::int64_t bytes) {
    write_holding(alike, bytes, kHoldingsWithPaths * bytes >= all_bytes || alike[0].block.is_arena, saw_all, message);
    ++count;
  });
  return count;
}

std::uint32_t write_idle_variables(std::span<const IdleCandidate> candidates, Message& message) {
  static FixedText<16'384> lines;
  std::uint32_t count = 0;
  for (const IdleCandidate& candidate : candidates) {
    call_python("idle_lines", candidate.arguments, lines);
    if (lines[0] == 0) continue;
    message.add(IdleRecord{candidate.variable});
    for (const char* text :
         {candidate.name.data(), candidate.file.data(), candidate.function.data(), std::as_const(lines).data()})
      message.add_text(text);
    ++count;
  }
  return count;
}

bool begin_walk(const WalkRequest& request, WalkRecord& record) {
  const PatientLock lock(history_mutex());
  if (!lock) return false;
  record.space = request.space;
  record.live_bytes = live_bytes_in(request.space);
  if (request.is_for_peak && finds_peak()) note_moment_of_walk(request.space);
  return tallies.resize(static_cast<std::uint32_t>(counted_sites().size())) && copy_live_blocks(request.is_wanted);
}

std::span<HeldBlock> walk_as_far_as_needed(const WalkRequest& request, WalkOutcome& outcome) {
  const auto clock = [] { return now_nanoseconds(CLOCK_THREAD_CPUTIME_ID); };
  walk_from_variables();
  tally_blocks(request);
  const auto [unexplained, new_bytes] = unexplained_bytes(request);
  const bool leaves_much = unexplained >= request.least_unexplained_bytes;
  const bool goes_on = leaves_much && request.is_enough_new(new_bytes, unexplained);
  const std::int64_t before_the_rest = clock();
  if (goes_on) {
    remember_unexplained_bytes(request);
    for (const Tier tier : {Tier::libraries, Tier::unreached}) walk_up_to(tier);
  }
  allow_for_unseen_references();
  const std::span<HeldBlock> blocks = tally_blocks(request);
  outcome.left_much_unexplained = leaves_much && !goes_on;
  outcome.nanoseconds_from_variables = goes_on ? before_the_rest : clock();
  outcome.nanoseconds_for_the_rest = goes_on ? clock() - before_the_rest : 0;
  return blocks;
}

}  // namespace

WalkOutcome find_holdings(const WalkRequest& request, Message& message) {
  constexpr std::int64_t kPartsOfLiveForIdle = 50;
  pause_collector();
  WalkOutcome outcome{};
  WalkRecord record{.number = request.number, .is_for_peak = request.is_for_peak};
  std::size_t candidates = 0;
  message.add(record);
  if (begin_walk(request, record)) {
    const std::span<HeldBlock> blocks = walk_as_far_as_needed(request, outcome);
    outcome.is_complete = !walk_was_stopped();
    if (outcome.is_complete) {
      candidates = choose_idle_candidates(
          blocks, request.is_for_peak && finds_peak() ? record.live_bytes / kPartsOfLiveForIdle : INT64_MAX);
      record.holdings = write_holdings(blocks, outcome.nanoseconds_for_the_rest != 0, message);
    }
  }
  forget_walked_objects();
  forget_variables();
  forget_live_blocks();
  tallies.clear();
  record.idle_variables = write_idle_variables(std::span(idle_candidates).first(candidates), message);
  resume_collector();
  message.rewrite(0, record);
  outcome.is_complete = outcome.is_complete && message.is_whole();
  return outcome;
}

}  // namespace memprobe::guard
