#include "in_process/program/runtime/sites.h"

#include <unwind.h>

#include <array>

#include "in_process/guard/address_table.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

constexpr std::size_t kMaxSites = 65'536;
constexpr std::size_t kMaxSitesOfLibrary = kMaxSites / 2;
constexpr std::size_t kShortcutSets = 512;
constexpr std::size_t kShortcutsPerSet = 16;
constexpr std::size_t kMaxFrames = std::tuple_size_v<decltype(RawStack::frames)>;

/// Unwinding takes longer than many small operators do. A shortcut remembers where on the thread's stack the return
/// addresses of a site lay. If they all lie there again, it is the same site.
struct Shortcut {
  std::uintptr_t frame;  ///< of `current_site`; 0 for an unused shortcut
  Site* site;
  std::array<std::uint32_t, kMaxFrames> offsets;  ///< from `frame`

  /// If one return address matches, the next frame is on the stack too, and is safe to read.
  [[nodiscard]] bool matches() const {
    for (std::size_t i = 0; i < site->stack.depth; ++i) {
      if (*reinterpret_cast<const std::uint64_t*>(frame + offsets[i]) != site->stack.frames[i] + 1) return false;
    }
    return true;
  }
};

struct ShortcutSet {
  std::array<Shortcut, kShortcutsPerSet> shortcuts;
  std::size_t added;
};

struct SiteTable {
  AddressTable<Site*> by_hash;
  std::array<Site, kMaxSites> sites;
  std::array<ShortcutSet, kShortcutSets> shortcut_sets;
};

constinit Guarded<SiteTable> site_table;
/// Stands for all stacks that there is no room for.
constinit Site unknown_site{};

struct Walk {
  std::uintptr_t frame;
  std::uintptr_t last_bottom = 0;
  RawStack stack;
  Shortcut shortcut{};
  bool has_shortcut = true;

  /// `bottom` is the end of the frame that returns to `address`.
  void add(std::uint64_t address, std::uintptr_t bottom) {
    // x86-64 keeps a return address in the last word of a frame, and aarch64 near its start.
    std::uintptr_t place = bottom - sizeof address;
    const std::uintptr_t lowest = std::max(last_bottom, frame);
    has_shortcut = has_shortcut && bottom > lowest && bottom - frame < UINT32_MAX;
    while (has_shortcut && *reinterpret_cast<const std::uint64_t*>(place) != address) {
      place -= sizeof address;
      has_shortcut = place >= lowest;
    }
    shortcut.offsets[stack.depth] = static_cast<std::uint32_t>(place - frame);
    stack.frames[stack.depth++] = address - 1;  // inside the call
    last_bottom = bottom;
  }
};

_Unwind_Reason_Code take_frame(_Unwind_Context* context, void* argument) {
  auto& walk = *static_cast<Walk*>(argument);
  int interrupted = 0;
  const std::uint64_t address = _Unwind_GetIPInfo(context, &interrupted);
  const std::uintptr_t bottom = _Unwind_GetCFA(context);
  if (address == 0 || interrupted != 0) return _URC_END_OF_STACK;
  if (walk.stack.depth != 0 || bottom > walk.frame) walk.add(address, bottom);
  return walk.stack.depth < kMaxFrames ? _URC_NO_REASON : _URC_END_OF_STACK;
}

Site* intern(SiteTable& table, const RawStack& stack, LibraryInfo* library, std::uint32_t python_stack = 0) {
  std::uint64_t hash = python_stack;
  for (const std::uint64_t address : stack.frames) hash = mix(hash, address);
  hash |= 1U;
  if (Site* const* known = table.by_hash.find(hash)) return *known;
  if (library != nullptr && (library->site_count == kMaxSitesOfLibrary || table.by_hash.size() == kMaxSites))
    return &library->other_sites;
  if (table.by_hash.size() == kMaxSites) return nullptr;
  Site& site = table.sites[table.by_hash.size()];
  site.stack = stack;
  if (library != nullptr) {
    site.library_blocks = &library->live_blocks;
    ++library->site_count;
  }
  return table.by_hash.insert(hash, &site) ? &site : nullptr;
}

}  // namespace

[[gnu::noinline]] Site& current_site(LibraryInfo* library) {
  const std::uintptr_t frame = address_of(__builtin_frame_address(0));
  const std::size_t set = mix(0, frame) % kShortcutSets;
  Site* site = nullptr;
  site_table.with([&](const SiteTable& table) {
    const auto& shortcuts = table.shortcut_sets[set].shortcuts;
    const auto* known =
        std::ranges::find_if(shortcuts, [&](const Shortcut& one) { return one.frame == frame && one.matches(); });
    if (known != shortcuts.end()) site = known->site;
  });
  if (site != nullptr) return *site;
  Walk walk{frame};
  _Unwind_Backtrace(take_frame, &walk);
  site_table.with([&](SiteTable& table) {
    walk.shortcut.frame = frame;
    site = walk.shortcut.site = intern(table, walk.stack, library);
    ShortcutSet& own = table.shortcut_sets[set];
    if (site != nullptr && walk.has_shortcut && site->stack.depth != 0)
      own.shortcuts[own.added++ % kShortcutsPerSet] = walk.shortcut;
  });
  return site != nullptr ? *site : unknown_site;
}

Site& site_from_python(const Site& site, std::uint32_t python_stack) {
  Site* own = nullptr;
  site_table.with([&](SiteTable& table) { own = intern(table, site.stack, nullptr, python_stack); });
  return own != nullptr ? *own : unknown_site;
}

BoundedMutex& sites_mutex() { return site_table.mutex(); }

}  // namespace memprobe::guard
