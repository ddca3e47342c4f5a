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
  SentBool is_known = false;
  std::uint8_t scalar_type = 0;  ///< LibTorch's number for it
  std::uint8_t rank = 0;
  std::array<std::int64_t, 6> sizes{};
};

/// An allocation that has just failed.
struct RefusalRecord {
  std::uint64_t bytes = 0;  ///< 0 for none
  std::int64_t live_bytes = 0;
  double seconds = 0;
  std::uint32_t site = 0;  ///< its own
  std::uint32_t sites = 0;
  std::uint32_t pauses = 0;  ///< so far, and its own
};

using FileName = FixedText<512>;

/// The pages of a mapped file that tensors of one role stand on, as far as they are not live. Its FileName follows.
struct MappedFileRecord {
  std::uint16_t name = 0;  ///< only the process knows these numbers
  Role role{};
  std::int64_t bytes = 0;
  std::int64_t resident_bytes = 0;
};

/// What the kernel counted at one moment. Its Python stack follows, and then its MappedFileRecords.
struct ResidentRecord {
  double seconds = 0;
  std::int64_t live_bytes = 0;
  std::int64_t own_bytes = 0;  ///< anonymous and shared
  std::int64_t file_bytes = 0;
  std::int64_t mapped_bytes = 0;     ///< the part of those that tensors stand on
  std::int64_t free_heap_bytes = 0;  ///< that malloc says it has
  std::uint32_t files = 0;

  /// Libraries read much more of their code as the process exits, which makes no peak.
  [[nodiscard]] std::int64_t weight() const { return own_bytes + mapped_bytes; }
};

/// After it come its points, the ResidentRecords of the peak and of the highest resident size, the Python stack of the
/// peak, and its PeakSiteRecords and MomentRecords. A refusal then has PeakSiteRecords of what is live at that moment.
struct PeakRecord {
  Space space = kHostSpace;
  SentBool ended = false;
  SentBool saw_gradients = false;
  SentBool saw_activations = false;
  SentBool refusal_stands = false;  ///< an allocation failed, and no tensor was made since
  std::uint32_t points = 0;
  std::uint32_t sites = 0;    ///< those that changed; only a process that has the job's highest peak sends any
  std::uint32_t moments = 0;  ///< the same
  std::uint32_t pauses = 0;   ///< that had begun by the peak
  std::int64_t live_bytes = 0;
  double seconds = 0;  ///< on the monotonic clock
  std::int64_t highest_resident_bytes = 0;
  std::int64_t static_bytes = 0;    ///< the libraries' data, and the main thread's stack
  std::int64_t reserved_bytes = 0;  ///< the most that PyTorch's allocator has taken of a GPU
  RefusalRecord refusal;
};

/// What became of the graphs that saved a site's tensors. Where they differ, the later in this list counts.
enum class GraphFate : std::uint8_t { unknown, dropped, ran };

/// Where in a model a tensor was made. A module goes by the address of its object.
struct LayerRecord {
  std::uint64_t module = 0;    ///< the innermost that was running
  std::uint64_t finished = 0;  ///< the last that had returned to it
  FixedText<48> module_class{};
  // In a backward pass. The modules are then those of the forward pass that made the node.
  FixedText<80> node_type{};  ///< its mangled name
  SentBool has_maker = false;
  std::uint32_t maker_site = 0;  ///< which has the Python stack that made the node
};

/// What a site held at the peak, for one layer.
struct PeakSiteRecord {
  std::uint32_t site = 0;
  std::uint32_t part = 0;  ///< a number for the site and the layer; 0 for what was made outside any
  RoleBytes bytes{};
  RoleBytes blocks{};
  TensorShape shape;  ///< of its largest tensor
  GraphFate graph_fate = GraphFate::unknown;
  SentBool is_sampled = false;  ///< so its figures are estimates
  LayerRecord layer;
};

/// A high moment other than the peak, which would be the peak if that were lower. Its Python stack follows, and then a
/// SiteLevel for each large site.
struct MomentRecord {
  std::uint32_t place = 0;   ///< it replaces the one that had that
  std::uint32_t pauses = 0;  ///< that had begun by then
  std::uint32_t sites = 0;
  std::int64_t live_bytes = 0;
};

}  // namespace memprobe
