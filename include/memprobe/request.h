#pragma once

// What the supervisor asks of a worker.

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "memprobe/call.h"
#include "memprobe/guard.h"
#include "memprobe/sanitizer_tool.h"

namespace memprobe {

/// What `--sanitizer` chooses. A worker is told the one that watches its CPU heap.
enum class Sanitizer { automatic, guard, valgrind, asan, compute_sanitizer, none };

/// A library of operators that is not LibTorch's.
struct Extension {
  std::string path;
  bool from_user = false;
  bool instrumented = false;       ///< built with -fsanitize=address
  bool registers_kernels = false;  ///< it calls the functions behind TORCH_LIBRARY or TORCH_LIBRARY_IMPL
  bool operator==(const Extension&) const = default;
};

/// LibTorch, or a library that Python has loaded by the time that it loads an extension.
struct Library {
  std::string path;
  bool global = false;  ///< its symbols are offered to libraries that do not link it
  bool operator==(const Library&) const = default;
};

/// On each side of a tensor on a device.
inline constexpr std::size_t kBandBytes = 4096;

/// What a worker loads once, before it forks the children that run cases.
struct WorkerSetup {
  std::vector<Library> libraries;  ///< in loading order
  std::string torch_version;
  std::string adapter;  ///< empty for work that needs no LibTorch
  std::vector<Extension> extensions;
  int threads = 1;
  Sanitizer watch = Sanitizer::none;
  int gpu = -1;                     ///< the one to run cases on, if any
  bool guard_bands = false;         ///< around inputs on the GPU
  bool copies_are_watched = false;  ///< by a tool that objects to a copy of device memory that was never written
  /// False makes the worker its own only child: for a tool that follows one process, or when it has nothing to load.
  bool forks = true;
  std::string back_end;  ///< the type of that device, unless it is reached through NVIDIA's driver

  bool operator==(const WorkerSetup&) const = default;
};

enum class Allocator {
  malloc,
  calloc,
  realloc,
  plain_new,
  aligned_alloc,
  posix_memalign,
  aligned_new,
  mmap,
  torch,
  executorch,
  device,
  pitched,
  stream_ordered,
  page_locked
};

/// ExecuTorch's FileDataLoader and MmapDataLoader.
enum class Loader { file, mmap };

struct AlignRequest {
  Allocator allocator = Allocator::malloc;
  std::uint64_t size_bytes = 0;
  std::uint64_t alignment_bytes = 0;
  std::uint64_t samples = 0;
  std::string file;  ///< when set, each block is loaded with this file's bytes
  std::uint64_t offset_bytes = 0;
  Loader loader = Loader::file;
};

/// `copies` pins nothing, and sends patterns to a device and back in many forms.
enum class PinMethod { mlock, page_locked, registered, torch, copies };

struct LockRequest {
  std::uint64_t size_bytes = 0;
  PinMethod method = PinMethod::mlock;
};

struct ListGpusRequest {};

struct ProofRequest {
  SanitizerTool tool = SanitizerTool::memcheck;
  std::uint64_t serial = 0;
};

struct DescribeRequest {
  std::string name;  ///< empty for all operators
};

/// Compare the outputs with the reference for `topk` of argument 0.
struct TopkCheck {
  std::int64_t k = 0;
  std::int64_t dim = 0;
  bool largest = true;
  bool sorted = true;
};

/// Compare the output with the reference for `roi_align` of arguments 0 (input or gradient) and 1 (boxes).
struct RoiAlignCheck {
  Shape input_shape;
  std::int64_t pooled_height = 0;
  std::int64_t pooled_width = 0;
  double spatial_scale = 1;
  std::int64_t sampling_ratio = 0;
  bool aligned = false;
  bool backward = false;
  std::int64_t input_zero_point = 0;  ///< for integer input
  double box_scale = 1;               ///< for integer boxes
  std::int64_t box_zero_point = 0;
};

struct OutputIndex {
  int step = 0;
  int output = 0;
};

/// Calls to run in a row, and the seed of their inputs.
struct Program {
  std::vector<Call> calls;
  std::uint64_t seed = 0;
  std::uint64_t max_memory_bytes = 0;
  bool backward = false;                      ///< from the last call's outputs to every floating input
  std::vector<std::string> without_gradient;  ///< the arguments that the backward pass leaves out
  bool plain = false;                         ///< every dense input is contiguous, whatever its layout says
};

struct OperatorRequest {
  Program program;
  std::optional<TopkCheck> topk;
  std::optional<RoiAlignCheck> roi_align;
  std::vector<OutputIndex> may_be_unset;
  std::uint64_t tensor_alignment_bytes = 1;
  bool vary_padding = false;  ///< look for output that depends on the bytes after an aligned tensor
  bool trace = false;         ///< record where each block is allocated and freed, and which become outputs
  // With either of these the program runs once, for its faults alone.
  Squeeze squeeze = Squeeze::none;
  std::uint64_t spared_serial = 0;
  std::optional<Program> plain;  ///< one that must give the same results
  bool describes_outputs = false;
  std::optional<Program> on_cpu;  ///< one that must give the same results there, but for the next
  std::vector<OutputIndex> may_differ;
  std::vector<OutputIndex> follow_ties;  ///< these may differ too, if the first input has equal elements
};

struct LeakRequest {
  Program program;
  std::uint64_t iterations = 0;
  std::uint64_t tolerance_bytes = 0;
  double budget_seconds = 0;  ///< for the iterations asked for; 0 runs them all
  double limit_seconds = 0;   ///< for the whole case; 0 is no limit
};

using Request = std::variant<AlignRequest, LockRequest, DescribeRequest, OperatorRequest, LeakRequest, ListGpusRequest,
                             ProofRequest>;

}  // namespace memprobe
