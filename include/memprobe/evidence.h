#pragma once

// What a worker reports. It holds numbers and addresses; verdicts and wording are the supervisor's.

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "memprobe/call.h"
#include "memprobe/finding.h"
#include "memprobe/gpu_info.h"
#include "memprobe/guard.h"
#include "memprobe/obstacle.h"

namespace memprobe {

/// The worker has loaded its setup.
struct Ready {
  std::string malloc_library;
};

struct ChildStarted {
  int pid = 0;
};

struct ChildEnded {
  int wait_status = 0;
};

/// The case has started, or is still making calls. Its timeout counts from the latest one.
struct Heartbeat {};

/// Says which block is which output or argument, so that a fault on it can name it.
struct NamedBlock {
  std::uint64_t serial = 0;  ///< on a GPU and under valgrind, its address
  std::string name;
  BufferRole role = BufferRole::other;
  std::uint64_t element_bytes = 0;
  int step = -1;  ///< of a chain: the one that it is an argument or output of
  std::uint64_t size_bytes = 0;
};

/// In a chain, says which step the faults that follow belong to: -1 once the last is over.
struct StepStarted {
  /// In any program, this stands for the run on the CPU that a device's results are compared with.
  static constexpr int kOnCpu = -2;

  int step = -1;
};

struct AlignEvidence {
  std::uint64_t samples = 0;
  std::uint64_t misaligned = 0;
  std::uint64_t min_alignment_bytes = 0;
  std::uint64_t overrun_bytes = 0;  ///< the longest way from a block up to the next aligned address
  std::optional<std::uint64_t> first_wrong_byte;
  std::string refusal;  ///< why the allocator stopped giving blocks
  bool unsupported = false;
  std::uint64_t outside_block_bytes = 0;  ///< of a segment that a loader pushed out of its block
  bool gives_handles = false;             ///< where others give addresses
  bool blocks_overlap = false;
};

struct GpuList {
  std::vector<GpuInfo> gpus;
};

/// The worker has run the kernel that proves the sanitizer.
struct ProofRan {};

struct GpuPinEvidence {
  std::string refusal;
  bool pinned = false;
  bool still_pinned = false;  ///< after it was released
  std::optional<std::uint64_t> first_wrong_byte;
};

struct CopyEvidence {
  std::uint64_t copies = 0;
  std::uint64_t refused_copies = 0;
  std::string refusal;                 ///< the first
  std::string wrong_copy;              ///< the first, in words
  std::uint64_t first_wrong_byte = 0;  ///< of its target's storage
  bool wrote_beside = false;           ///< that byte is none of the target's elements
};

struct LockEvidence {
  std::uint64_t rounded_bytes = 0;  ///< the size in whole pages
  std::uint64_t locked_bytes = 0;
  std::uint64_t resident_bytes = 0;
  std::uint64_t still_locked_bytes = 0;      ///< after unlocking
  std::optional<std::uint64_t> limit_bytes;  ///< none when unlimited
  int error_number = 0;
};

struct ListedOperator {
  Schema schema;
  std::vector<std::string> backends;  ///< the dispatch keys that have a kernel for it
  bool from_user = false;
};

struct Description {
  std::optional<Schema> schema;
  std::vector<std::string> known_names;     ///< every operator, when this one is unknown
  std::vector<std::string> user_operators;  ///< those that the `--load` libraries defined
  std::vector<std::string> idle_libraries;  ///< the `--load` libraries, when none registered an operator or a kernel
  std::vector<ListedOperator> operators;    ///< all of them, by name, when the request names none
};

struct Thrown {
  std::string message;
  bool out_of_memory = false;
  bool not_implemented = false;
};

/// Bytes of one tensor that a detector objects to.
struct BufferDamage {
  std::string name;
  std::uint64_t size_bytes = 0;
  std::int64_t offset_bytes = 0;
  std::uint64_t elements = 0;  ///< how many are affected; 0 when it is the shape that changed
  std::uint64_t total_elements = 0;
  bool never_written = false;  ///< they hold the heap's fill, as opposed to something computed from it
  int step = -1;               ///< of a chain
};

struct Mismatch {
  std::string buffer;
  std::string what;
  std::string values;  ///< against the CPU: what is wrong, such as floats, integers or the shape
};

/// A written argument, such as `out=`, that shares bytes with an input.
struct Overlap {
  std::string output;
  std::string input;
};

struct OperatorEvidence {
  std::optional<Thrown> thrown;
  std::optional<std::string> device_error;
  std::vector<BufferDamage> overrun_inputs;  ///< writes into their guard bands
  std::vector<BufferDamage> modified_inputs;
  std::vector<BufferDamage> unset_outputs;
  std::optional<BufferDamage> padding_read;  ///< the aligned tensor whose padding changes the output
  std::optional<Overlap> overlap;
  std::optional<Mismatch> mismatch;
  bool fill_decides_throw = false;
  bool placement_decides_throw = false;
  bool nondeterministic = false;
  bool opaque_output = false;
  std::uint64_t guarded_blocks = 0;
  std::uint64_t canary_blocks = 0;
  std::uint64_t reused_slots = 0;
  std::uint64_t refused_bytes = 0;
  Squeeze slack_needs = Squeeze::none;
  double call_seconds = 0;
  bool needs_fresh_process = false;           ///< too many blocks outlived their calls
  std::vector<std::string> without_gradient;  ///< the arguments that the operator refused to differentiate
  std::string not_compared;                   ///< why not with the plain program
  std::vector<Value> returned;
  // On a back end.
  std::vector<BufferDamage> overrun_outputs;
  std::vector<std::string> outputs_without_bands;
  std::vector<std::string> cpu_fallbacks;
  std::string not_compared_with_cpu;  ///< why not
  bool has_ties = false;
  bool results_are_on_host = false;  ///< though the first input is on the device
  bool cpu_takes_it = false;         ///< where the device threw
};

/// The least and most of a resource that was held between calls, over one stretch of calls.
struct Span {
  std::int64_t low = 0;
  std::int64_t high = 0;
};

/// How one resource developed, in stretches of `calls_per_span` calls, relative to before the first call.
struct Series {
  std::vector<Span> spans;
  std::uint64_t calls_per_span = 1;
};

/// Where blocks that stayed alive came from.
struct LeakSite {
  std::vector<std::uint64_t> stack;
  std::string argument;  ///< set when the blocks are one of the inputs
  std::uint64_t bytes = 0;
  std::uint64_t blocks = 0;
  bool tensor = false;
};

struct DeviceLeakEvidence {
  Series allocated_bytes;
  Series cached_bytes;
  Series driver_bytes;  ///< in use on the device beyond those two, by any process
  bool driver_growth_is_ours = false;
  bool has_driver = true;
  bool counts_storages = false;  ///< for want of figures from the allocator
};

struct LeakEvidence {
  std::optional<std::string> device_error;
  std::optional<DeviceLeakEvidence> device;
  std::uint64_t calls = 0;
  std::uint64_t throwing_calls = 0;
  std::optional<Thrown> thrown;
  Series heap_bytes;
  Series mapped_bytes;
  Series descriptors;
  Series threads;
  std::int64_t rss_growth_bytes = 0;
  std::vector<LeakSite> sites;  ///< inputs first, then the largest
  std::string retained_input;   ///< one that is still alive after the last call
  std::string newest_descriptor;
  std::uint64_t refused_bytes = 0;
  std::vector<std::string> cpu_fallbacks;
};

/// What became of the `pin_memory` method of a class.
enum class OwnPin { none, ran, passed_over };

/// One node of a batch as Python saw it, before or after the pin function.
struct BatchView {
  std::string kind;  ///< `tensor`, `leaf` or `container`
  std::string type;
  std::uint64_t type_id = 0;
  std::string key;
  std::string content;  ///< a leaf's value or digest; a container's state besides its items
  bool pinned = false;
  bool attribute = false;  ///< of its parent, and not one of its items
  OwnPin own_pin = OwnPin::none;
  std::vector<BatchView> children;
};

struct BatchEvidence {
  BatchView before;
  BatchView after;
  std::optional<std::string> thrown;
  bool really_pinned = false;  ///< a GPU was used, where otherwise the pin calls are only recorded
};

/// The answer to a request. It is empty until one arrives.
using Evidence = std::variant<std::monostate, Trouble, AlignEvidence, LockEvidence, BatchEvidence, OperatorEvidence,
                              LeakEvidence, Description, GpuList, ProofRan, GpuPinEvidence, CopyEvidence>;

/// All that a worker sends: news of itself and of the case that it runs, and then the answer.
using Message = std::variant<Ready, ChildStarted, ChildEnded, Heartbeat, NamedBlock, StepStarted, Evidence>;

}  // namespace memprobe
