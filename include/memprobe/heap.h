#pragma once

// Who holds the memory of a process at one moment, as a report gives it.

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "memprobe/holder.h"
#include "memprobe/role.h"

namespace memprobe {

/// The part of a file that tensors of one role stand on, and that has not been written to.
struct MappedFile {
  std::string file;
  Role role = Role::tensors;
  std::int64_t bytes = 0;
  std::int64_t resident_bytes = 0;
};

/// The live bytes less `untouched_bytes`, and all the others, add up to `resident_bytes`.
struct ResidentAccount {
  std::int64_t resident_bytes = 0;
  std::int64_t file_bytes = 0;
  std::int64_t static_bytes = 0;
  std::int64_t allocator_bytes = 0;
  std::int64_t untouched_bytes = 0;
  std::int64_t unexplained_bytes = 0;
  std::vector<MappedFile> mapped_files;  ///< a part of `file_bytes`
};

enum class Content : std::uint8_t { tensors, arrays, objects };

inline constexpr std::array kContentNames{"tensors", "arrays", "objects"};

/// What sort of thing a holder is.
enum class HolderSort : std::uint8_t {
  users,
  library,
  cache,         ///< of `functools`
  optimizer,     ///< with parameters that no module has any more
  running_code,  ///< the values of unfinished expressions, and what changed while it was read
  small_ones,    ///< all holders that are too small to be listed
};

inline constexpr std::array kHolderSortNames{"user", "library", "cache", "optimizer", "running-code", "small"};

struct HeldAmount {
  std::int64_t bytes = 0;
  std::int64_t count = 0;  ///< of storages or arrays
  // These are parts of `bytes`.
  std::int64_t used_bytes = 0;
  std::int64_t mapped_bytes = 0;  ///< unchanged pages of a file
  std::int64_t absent_bytes = 0;  ///< not resident
  std::int64_t shared_bytes = 0;  ///< that another process may have too

  void add(const HeldAmount& other, std::int64_t sign = 1) {
    for (const auto part : {&HeldAmount::bytes, &HeldAmount::count, &HeldAmount::used_bytes, &HeldAmount::mapped_bytes,
                            &HeldAmount::absent_bytes, &HeldAmount::shared_bytes})
      this->*part += sign * other.*part;
  }
  [[nodiscard]] std::int64_t live_bytes() const { return bytes - mapped_bytes; }
};

/// What one holder has of one content, role and kind on one device.
struct HeapHolder {
  Holder holder;
  HolderSort sort = HolderSort::users;
  Content content = Content::objects;
  Role role = Role::other;
  std::string device = "cpu";
  HeldAmount amount;
  std::uint64_t most_entries = 0;            ///< of a container that has a bound
  std::uint64_t address = 0;                 ///< by which it is known again, when another path leads to it
  std::optional<std::int64_t> change_bytes;  ///< against a baseline, or over a watch

  /// What is mapped from a file and not resident takes no memory.
  [[nodiscard]] std::int64_t weight() const {
    return amount.bytes - std::min(amount.mapped_bytes, amount.absent_bytes);
  }
};

struct Heap {
  ResidentAccount account;
  std::vector<HeapHolder> holders;  ///< the largest first, or with changes the largest change
  std::string torch;                ///< its version, where it is imported
  std::uint64_t objects = 0;        ///< that were walked

  /// On the host.
  [[nodiscard]] std::int64_t live_bytes() const {
    std::int64_t bytes = 0;
    for (const HeapHolder& row : holders) bytes += row.device == "cpu" ? row.amount.live_bytes() : 0;
    return bytes;
  }
};

}  // namespace memprobe
