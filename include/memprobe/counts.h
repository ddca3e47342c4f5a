#pragma once

// What a process that counts its memory sends: a BatchRecord, and then parts. Each part is a CountsPart and the record
// of that name. If the last one is a pause or a question about a test, the process waits for an answer.

#include <cstdint>

#include "memprobe/program.h"
#include "memprobe/python_place.h"
#include "memprobe/role.h"

namespace memprobe {

enum class CountsPart : std::uint32_t { site, span, peak, pause, test, gains };

/// A bool that may be read from any byte.
class SentBool {
 public:
  constexpr SentBool(bool value = false) : byte_(value ? 1 : 0) {}
  constexpr operator bool() const { return byte_ != 0; }

 private:
  std::uint8_t byte_;
};

struct BatchRecord {
  ProgramMessage type = ProgramMessage::counts;
  SentBool first = false;
  SentBool forked = false;
  std::int32_t parent = 0;  ///< the process that it was forked from, whose sites it began with
  std::uint32_t inherited_sites = 0;
  std::uint64_t bytes = 0;            ///< of its parts
  std::uint64_t library_changes = 0;  ///< goes up when its memory map has to be read again
  std::uint64_t block_tables = 0;     ///< the address of its BlockTables
  PythonPlace python;
  FixedText<32> rank{};
};

/// Why a thread waits in the library. The supervisor decides whether to look at the process meanwhile.
enum class PauseReason : std::uint8_t {
  high,        ///< it is at the job's peak, and higher than at any such pause before
  high_again,  ///< it has come back to the peak
  next_line,   ///< the block of the last pause has a holder by now
  refusal,     ///< an allocation has failed
  checkpoint,  ///< `kSpansPerCheckpoint` more spans have been sent
  exit,
  test_rise,  ///< a test's call is above its budget
  test_kept,  ///< a test has kept more than it may
};

/// The SiteLevels of its large sites follow.
struct PauseRecord {
  PauseReason reason = PauseReason::high;
  Space space = kHostSpace;
  std::uint32_t number = 0;  ///< from 1 on; a forked process goes on from its parent's
  std::uint32_t sites = 0;
  std::uint32_t test = 0;
  std::int64_t live_bytes = 0;  ///< in that space
  /// The block that the thread is making, and has not returned yet; or 0.
  std::uint64_t new_block = 0;
  std::int64_t new_block_bytes = 0;
};

struct SiteLevel {
  std::uint32_t site = 0;
  std::uint32_t kibibytes = 0;

  [[nodiscard]] std::int64_t bytes() const { return std::int64_t{kibibytes} * 1024; }
};

/// RoleRecords follow, up to the end.
struct PauseAnswer {
  std::uint32_t returns_to_skip = 0;  ///< before the next `high_again`
  SentBool wants_next_line = false;
};

/// For a tensor that an optimizer holds.
struct RoleRecord {
  std::uint64_t block = 0;
  std::uint64_t bytes = 0;
  Role role = Role::optimizer;
};

}  // namespace memprobe
