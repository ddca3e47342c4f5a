#pragma once

// What each process tells the supervisor under `run --peak`.

#include <array>
#include <cstdint>

#include "memprobe/memory_span.h"
#include "memprobe/role.h"

namespace memprobe {

/// A curve has up to this many points. When they are used up, each two become one.
inline constexpr std::size_t kMaxTimePoints = 256;

struct TensorShape {
  std::int8_t scalar_type = -1;  ///< LibTorch's number for it; negative where the shape is not known
  std::uint8_t rank = 0;
  std::array<std::int64_t, 6> sizes{};
};

/// An allocation that has just failed.
struct RefusalRecord {
  std::uint64_t bytes = 0;  ///< 0 for none
  std::int64_t live_bytes = 0;
  double seconds = 0;
  std::uint32_t sites = 0;
};

/// After it come its points, the Python stack of the peak, and its PeakSiteRecords. A refusal then has a SiteRecord for
/// its own place, and PeakSiteRecords of what is live at that moment.
struct PeakRecord {
  ProgramMessage type = ProgramMessage::peak;
  bool first = false;
  bool forked = false;
  bool ended = false;
  bool new_libraries = false;  ///< the process then waits for an answer, so that its memory map can be read
  bool saw_gradients = false;
  bool saw_activations = false;
  std::uint32_t points = 0;
  std::uint32_t sites = 0;  ///< those that changed; only a process that has the job's highest peak sends any
  std::int64_t live_bytes = 0;
  double seconds = 0;  ///< on the monotonic clock
  std::int64_t highest_resident_bytes = 0;
  std::int64_t anonymous_bytes = 0;  ///< it has had at least this much without files
  std::int64_t static_bytes = 0;     ///< resident now, outside malloc and all counted mappings
  bool refusal_stands = false;       ///< an allocation failed, and no tensor was made since
  RefusalRecord refusal;
  FixedText<32> rank{};
};

/// What a site held at the peak.
struct PeakSiteRecord {
  std::uint32_t site = 0;
  bool is_new = false;  ///< a SiteRecord follows
  RoleBytes bytes{};
  RoleBytes blocks{};
  TensorShape shape;  ///< of its largest tensor
};

}  // namespace memprobe
