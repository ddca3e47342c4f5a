#pragma once

// What `memprobe run` and the library that it preloads into a program tell each other.

#include <array>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <cstring>
#include <string>

#include "memprobe/fault.h"
#include "memprobe/python_place.h"
#include "memprobe/sanitizer_tool.h"
#include "memprobe/simulation.h"

namespace memprobe {

/// Holds the path of a file that each process of the program maps as its ProgramSettings.
inline constexpr const char* kProgramVariable = "MEMPROBE_RUN";

/// `--guard`. Each includes those before it.
enum class GuardScope : std::uint8_t { tensors, extensions, all };

/// `--side`: which end of a block lies against a closed page. The supervisor makes two runs of `both`.
enum class Side : std::uint8_t { end, start, random, both };

struct ProgramOptions {
  GuardScope scope = GuardScope::extensions;
  Side side = Side::end;
  bool unset = false;
  bool leaks = false;
  bool peak = false;
  bool records = false;
  bool counts_tests = false;  ///< each of pytest's has its own peak, and what it keeps
  bool on_gpu = false;        ///< unless it counts, compute-sanitizer watches the program in place of the guard heap
  SanitizerTool tool = SanitizerTool::memcheck;
  std::uint64_t seed = 0;
  std::int64_t tolerance_bytes = 2 << 20;  ///< of `leaks`
  double overhead_percent = 0;             ///< of the time, that guard pages may take; 0 for no limit
  SimulationOptions simulation;

  /// In place of guarding blocks, the library counts them.
  [[nodiscard]] bool counts() const { return leaks || peak || counts_tests; }
  [[nodiscard]] bool simulates() const { return simulation.card.memory_bytes != 0; }
  [[nodiscard]] bool under_sanitizer() const { return on_gpu && !counts(); }
};

/// A string that ends in a zero byte.
template <std::size_t kBytes>
using FixedText = std::array<char, kBytes>;

/// The process under test wrote it, so it may lack its end.
template <std::size_t kBytes>
std::string text_in(const FixedText<kBytes>& text) {
  return {text.data(), strnlen(text.data(), kBytes)};
}

/// A process that has the library and cannot reach the supervisor maps a file of this name, which its memory map shows.
inline constexpr const char* kUnwatchedMark = "memprobe-unwatched";

/// The supervisor writes it before the program starts. A process of any user may read it, and none may write it.
struct ProgramSettings {
  ProgramOptions options;
  FixedText<4200> variable{};    ///< the entry in the environment that leads here
  FixedText<4096> state_file{};  ///< a process of another user cannot open it, and asks for it by a message
  FixedText<108> socket_name{};  ///< in the abstract namespace, unless it is a path
  FixedText<4096> preload{};     ///< the library's own entry in LD_PRELOAD
  FixedText<4096> python_folder{};
  // Copies of the last two, for a user who cannot read those; else empty.
  FixedText<4096> spare_preload{};
  FixedText<4096> spare_python_folder{};
  FixedText<4096> record_file{};  ///< for record.py to append to; empty without `--record`
};

/// A size and whose it is, in one word, so that they change together.
class ProcessBytes {
 public:
  ProcessBytes() = default;
  ProcessBytes(int pid, std::int64_t bytes)
      : word_(static_cast<std::uint64_t>(bytes) << kPidBits | static_cast<unsigned>(pid)) {}

  [[nodiscard]] int pid() const { return static_cast<int>(word_ % (1U << kPidBits)); }
  [[nodiscard]] std::int64_t bytes() const { return static_cast<std::int64_t>(word_ >> kPidBits); }

 private:
  static constexpr unsigned kPidBits = 22;  // Linux has no higher pid, and this leaves room for 4 TiB

  std::uint64_t word_ = 0;
};

/// Memory that has a peak of its own: 0 is the host's, and the rest are the devices' in the order of their first
/// use. Further devices share the last.
using Space = std::uint8_t;
inline constexpr Space kHostSpace = 0;
inline constexpr Space kSpaces = 17;

/// What memprobe advises for glibc's MALLOC_MMAP_THRESHOLD_.
inline constexpr std::size_t kAdvisedMmapThresholdBytes = 65'536;

inline constexpr const char* kSharedMemoryFolder = "/dev/shm";

enum class Resource : std::uint8_t { none, descriptors, shared_memory };

/// The first time that something happened in any process of the job, which is worth no more than a note.
template <typename Facts>
struct FirstTime {
  std::atomic<bool> is_taken = false;
  std::atomic<bool> is_written = false;
  Facts facts;
  std::array<char, 65'536> python_stack{};  ///< as it is sent
};

/// A process has run out of something. Without a descriptor it could send no message.
struct ShortageRecord {
  Resource resource = Resource::none;
  std::uint64_t limit = 0;
};

/// A tensor was made on memory whose address is no multiple of its elements' size.
struct MisalignmentRecord {
  std::uint16_t scalar_type = 0;
  std::uint8_t remainder = 0;
};

/// A process in which the plugin runs tests. A fault of its descendants is that of its test too.
struct TestRunner {
  std::atomic<int> pid = 0;
  FixedText<1024> test{};  ///< empty between two
};

/// A process, and the site at which its parent started it. Or the same for a segment of shared memory, by its inode.
class Birth {
 public:
  static constexpr std::size_t kPlaces = 4096;

  Birth() = default;
  Birth(int child, int parent, std::uint32_t site)
      : bits_((std::uint64_t{site} << kPidBits | static_cast<unsigned>(parent)) << kPidBits |
              static_cast<unsigned>(child)) {}

  static std::size_t place_of(int child) { return static_cast<unsigned>(child) % kPlaces; }
  static int number_of_inode(std::uint64_t inode) { return static_cast<int>(inode % (1U << kPidBits)); }
  [[nodiscard]] int child() const { return static_cast<int>(bits_ % (1U << kPidBits)); }
  [[nodiscard]] int parent() const { return static_cast<int>((bits_ >> kPidBits) % (1U << kPidBits)); }
  [[nodiscard]] std::uint32_t site() const { return static_cast<std::uint32_t>(bits_ >> 2 * kPidBits); }

 private:
  static constexpr unsigned kPidBits = 22;

  std::uint64_t bits_ = 0;
};

/// Shared memory, so its counts survive a process that is killed or calls `_exit`.
struct ProgramState {
  using Count = std::atomic<std::uint64_t>;

  Count watched_processes = 0;  ///< those that loaded LibTorch and proved their guard
  Count unset_processes = 0;    ///< those that also proved the check for `--unset`
  Count guarded_tensors = 0;
  Count guarded_blocks = 0;  ///< other than tensors
  Count canary_only_tensors = 0;
  Count canary_only_blocks = 0;
  Count refused_blocks = 0;      ///< those of the last two that were due guard pages, and for which the system had none
  Count passed_over_blocks = 0;  ///< that `--overhead` left with canaries
  Count guard_nanoseconds = 0;   ///< the most of any process
  Count slowest_nanoseconds = 0;  ///< the part of that for one library
  FixedText<4096> slowest_library{};
  Count delivered_faults = 0;
  Count undelivered_faults = 0;
  Count unredirected_processes = 0;      ///< where code that binds to glibc directly still reaches glibc's malloc
  Count unreadable_pythons = 0;          ///< whose frames the library cannot read
  Count privileged_programs = 0;         ///< that were started, and that the loader preloads nothing into
  FixedText<4096> privileged_program{};  ///< the first
  std::atomic<bool> complained_of_alignment = false;  ///< on stderr
  Count lost_calls = 0;                               ///< that `--record` could not write down
  Count unheard_processes = 0;                        ///< those that have counts which they could not send
  Count sent_batches = 0;                             ///< of counts
  Count skipped_counts = 0;                           ///< for want of a lock
  Count device_allocations = 0;                       ///< from the CUDA runtime
  Count cached_device_tensors = 0;                    ///< from PyTorch's caching allocator for CUDA
  Count device_asserts = 0;                           ///< calls of the CUDA runtime that ended with a failed one
  Count freed_heap_bytes = 0;       ///< in blocks that a lower MALLOC_MMAP_THRESHOLD_ would have kept out of the heap
  Count pinned_bytes = 0;           ///< the most of any process
  Count pinned_rounding_bytes = 0;  ///< the part of that which no tensor asked for
  Count device_types = 0;           ///< a bit for each c10::DeviceType on which a tensor has had data
  Count reporting_types = 0;        ///< the same for those whose allocators tell the profiler
  std::array<std::atomic<std::uint16_t>, kSpaces> space_devices{};  ///< each a c10::Device, or 0
  FixedText<64> back_end_name{};                                    ///< that another package has given its type
  std::atomic<bool> had_full_site_table = false;
  Count failed_proofs = 0;
  FixedText<256> proof_failure{};                            ///< the first
  FixedText<4096> torch_library{};                           ///< the path of the first watched process's libc10.so
  std::array<std::atomic<int>, 256> watched_pids{};          ///< the first ones
  std::array<std::atomic<ProcessBytes>, kSpaces> peak_live;  ///< the highest of any process
  std::atomic<ProcessBytes> peak_resident;                   ///< of the last process that had that record as it ended
  std::atomic<ProcessBytes>
      peak_anonymous;  ///< the most that one was seen to have resident, since the job was last read
  std::array<std::atomic<Birth>, Birth::kPlaces> births;
  std::array<std::atomic<Birth>, Birth::kPlaces> segments;  ///< that have a name, and so outlast their descriptors
  std::array<std::atomic<ProcessBytes>, 256> live_now;      ///< by pid, as of each process's last block with a site
  Count heartbeat = 0;                                      ///< the supervisor raises it for as long as it runs
  Count stalled_at = 0;  ///< one more than the heartbeat at which a process last gave up waiting
  FirstTime<ShortageRecord> shortage;
  FirstTime<MisalignmentRecord> misalignment;
  std::array<TestRunner, 256> test_runners;
  SimulationState simulation;
  std::array<FirstTime<SimulatedCall>, static_cast<std::size_t>(SimulationEvent::count)> simulation_events;

  // The launcher writes these, as compute-sanitizer does not pass on how a program ended.
  std::atomic<int> launcher_pid = 0;
  std::atomic<int> command_pid = 0;
  std::atomic<int> command_status = -1;  ///< its wait status

  void note_device(std::uint8_t type) {
    const std::uint64_t bit = std::uint64_t{1} << (type % 64U);
    if (type != 0 && (device_types.load(std::memory_order_relaxed) & bit) == 0) device_types |= bit;
  }
};

/// A process's handler for SIGSEGV is always the library's, so that signal, queued with one of these values, is a
/// request to it.
enum class ProcessRequest : int {
  native_stack = 0x6d700001,  ///< from another of its threads
  report_hang,
};

/// Each message has a connection of its own, and starts with the sender's pid and one of these. The supervisor answers
/// a fault with one byte, and `join` with a descriptor of the ProgramState as well.
enum class ProgramMessage : std::uint32_t { fault, counts, join, inquiry };

/// From `memprobe report`. The answer is the report, a zero byte, and a byte with the exit code.
struct InquiryRecord {
  ProgramMessage type = ProgramMessage::inquiry;
  std::uint32_t format = 0;
};

/// A supervisor's socket is named by this, its pid, a dash and a random number.
inline constexpr const char* kSocketPrefix = "memprobe-run-";

/// A program's own handler may end the process or recover, so a crash is told before it is called, and settled later.
enum class Standing : std::uint8_t {
  certain,
  provisional,
  // These two only settle the thread's provisional crash.
  upheld,
  withdrawn,
};

/// Deep enough to get through LibTorch to its caller.
using DeepStack = RawStackOf<256>;

/// Of a deeper Python stack, the innermost frames are kept.
inline constexpr std::size_t kMaxPythonFrames = 256;

/// A Python stack is sent as one of these for each frame, innermost first, each followed by its two names.
struct PythonFrameRecord {
  std::int32_t line = 0;
  std::uint16_t file_bytes = 0;
  std::uint16_t function_bytes = 0;
};
/// The line of the record that ends it.
inline constexpr std::int32_t kEndOfPythonStack = -1;

/// Three Python stacks follow it: those of the fault, of the block's allocation and of its freeing.
struct ProgramFaultRecord {
  ProgramMessage type = ProgramMessage::fault;
  FaultRecord record;
  Standing standing = Standing::certain;
  std::uint64_t count = 1;   ///< how many faults it stands for
  std::uint64_t thread = 0;  ///< as Python numbers threads
  DeepStack deep_stack;      ///< the record's, and what lies below that
  DeepStack creator_stack;   ///< that of the thread which started it, if it runs no Python
  FixedText<256> operator_name{};
  FixedText<1024> test{};
  FixedText<32> rank{};
  PythonPlace python;
};

/// Turns PyTorch's caching allocator off.
inline constexpr const char* kNoCachingVariable = "PYTORCH_NO_CUDA_MEMORY_CACHING";

/// Launchers tell a process its rank in one of these. The first that is set counts.
inline constexpr std::array kRankVariables{"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"};

}  // namespace memprobe
