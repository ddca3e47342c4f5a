#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "common/base/text.h"
#include "memprobe/evidence.h"
#include "memprobe/fault.h"
#include "memprobe/finding.h"
#include "memprobe/program.h"
#include "memprobe/report.h"
#include "supervisor/verdict/fit/simulated_run.h"
#include "supervisor/verdict/growth/bounded_caches.h"
#include "supervisor/verdict/growth/job_trend.h"
#include "supervisor/verdict/growth/memory_trend.h"
#include "supervisor/verdict/holders/holders.h"

namespace memprobe {

/// A fault record with names for its addresses.
struct Fault {
  FaultRecord record;
  Stack stack;
  Stack allocated_at;
  Stack freed_at;
  int step = -1;  ///< of a chain, when that is known
  // Of a SIGBUS: the file that is mapped at the address, and its size if it now ends before that.
  std::string mapped_file;
  std::optional<std::uint64_t> cut_to_bytes;
  std::optional<std::uint64_t> full_shared_memory_bytes;  ///< the size of /dev/shm, if the file is there and it is full
};

enum class Ending {
  finished,  ///< the evidence arrived
  stopped,   ///< the supervisor had seen enough after a fault
  died,      ///< see `wait_status`
  timed_out,
  starved,      ///< it got too little of the CPU to tell whether it hangs
  over_memory,  ///< the supervisor ended it for passing --max-memory
};

/// What one run of a case may take.
struct Limits {
  double timeout_seconds = 60;  ///< without a sign of progress
  std::uint64_t max_memory_bytes = UINT64_MAX;
  std::uint64_t allowance_bytes = 0;  ///< on top of that, for what is not the case's: stacks, tables, a tool's own
  bool stop_at_fault = true;          ///< false lets the case run on, since the fault may be one to ignore
  bool names_crashes = true;          ///< reading LibTorch's symbols takes a while
};

/// How the process fared that ran a case.
struct ProcessReport {
  Ending ending = Ending::finished;
  int wait_status = 0;
  Limits limits;
  bool began = true;  ///< it got through its own start, and began the case
  double seconds = 0;
  bool alone = true;  ///< no other case ran in it before
  bool on_gpu = false;
  bool on_back_end = false;
  bool failed_on_cpu = false;  ///< in the run that the device was to be compared with
  std::string malloc_library;
  std::optional<Trouble> machine_limit;  ///< one that it had reached when it last faulted
  std::string output_tail;               ///< the end of what it printed
};

/// What the detector adds to the worker's own account of an operator call.
struct DetectorReport {
  std::vector<std::string> checks;  ///< those that watched the call
  std::string summary;              ///< the detector in a few words, for people
  std::optional<Trouble> unproven;  ///< why its silence does not make a pass
  std::vector<Finding> device_findings;
  bool saw_device_assert = false;
  std::string flaws;                       ///< of the tool's version
  Squeeze failed_squeeze = Squeeze::none;  ///< the operator counts on the alignment that this takes away
};

/// A fault in one of a program's processes.
struct ProgramFault {
  Fault fault;
  ProgramPlace place;
  std::string operator_name;
  std::uint64_t count = 1;
  std::pair<int, std::uint64_t> last_block;     ///< the pid and the serial of its latest repeat
  std::string call;                             ///< its fingerprint across repeats; empty if the process ends with it
  std::optional<std::uint64_t> provisional_in;  ///< the thread whose handler has the signal, and may yet recover
};

/// A site's part in a rise or a cache.
struct SiteShare {
  std::int64_t bytes = 0;
  BlockKind kind = BlockKind::block;
  Stack stack;
  Stack python_stack;
  std::int64_t block_bytes = 0;  ///< the size of one of its blocks
  Holdings holdings;             ///< of those bytes
};

/// How the memory of one process went under `--leaks`.
struct ProcessMemory {
  int pid = 0;
  std::string rank;
  std::uint64_t progress = 0;
  MemoryTrend trend;
  // The sites of the trend, where they hold enough to be worth naming.
  std::vector<SiteShare> growing;
  std::vector<SiteShare> cached;
  std::vector<SiteShare> climbing;
  std::vector<SiteShare> filling;
  std::vector<SiteShare> kept_late;
  std::vector<SiteShare> made_afresh;  ///< ever larger blocks, which are no leak
  std::vector<SiteShare> garbage;      ///< the most that waited for the collector
  std::optional<Rise> freed;           ///< a rise that the process has let go of since
  bool trains = false;                 ///< it made gradients as it rose
  std::vector<MemoryPoint> curve;
  bool on_gpu = false;  ///< all this is about its tensors on GPUs, and not about its host memory
  bool forked = false;
  std::vector<BoundedCache> bounded_caches;  ///< the trend of live bytes leaves them out
};

/// Growth of the job that none of its processes shows by itself.
struct JobGrowth : JobRise {
  std::string process_name;
  Stack python_stack;            ///< that started the processes
  std::vector<SiteShare> sites;  ///< of the one process, where they explain its growth
};

/// A forked process that steadily copied what it had inherited.
struct Copier {
  int pid = 0;
  std::string rank;
  std::int64_t bytes = 0;
  std::vector<SiteShare> sites;  ///< that had made the data
};

/// The most that all processes of a program took together.
struct JobMemory {
  std::optional<std::uint64_t> peak_bytes;  ///< none if the kernel does not tell
  std::uint64_t processes = 0;              ///< at that peak
  std::uint64_t in_flight_bytes = 0;        ///< the shared memory that no process had mapped then
  std::uint64_t free_bytes = 0;             ///< that the machine or the cgroup had left at that peak
  std::optional<std::uint64_t> latest_bytes;
  std::uint64_t copied_bytes = 0;
  std::uint64_t shared_bytes = 0;
  std::uint64_t shared_limit_bytes = 0;  ///< the size of /dev/shm, or 0
  std::uint64_t descriptors = 0;         ///< of one process
  std::uint64_t descriptor_limit = 0;
  std::vector<JobPoint> curve;
  ProcessBytes highest_resident;  ///< as last read, of the process that had the most live bytes
};

/// The first time that a process ran out of something.
struct Shortage {
  Resource resource = Resource::none;
  std::uint64_t limit = 0;
  Stack python_stack;
};

struct Misalignment : MisalignmentRecord {
  Stack python_stack;
};

/// The last allocation that failed.
struct Refusal {
  std::uint64_t bytes = 0;
  std::map<std::string, std::uint64_t> ulimits;  ///< by their option
  bool was_overcome = false;                     ///< its process made a tensor afterwards
  Stack stack;
  ProgramPlace place;
  Peak moment;  ///< what was live then
};

struct DevicePeak {
  Peak peak;
  std::optional<Refusal> refusal;
};

/// One of pytest's tests that is above a limit of its marker.
struct TestMemory {
  std::string test;
  int pid = 0;
  bool is_kept = false;  ///< else it is the rise of its call
  std::int64_t bytes = 0;
  std::int64_t limit_bytes = 0;
  std::vector<SiteShare> sites;
};

/// A question from `memprobe report`, or from the pytest plugin.
struct Inquiry {
  std::optional<std::uint32_t> format;  ///< none for the findings of one test
  std::string answer;                   ///< for whoever hears of it to fill in
};

/// How a running job stands.
struct PresentMemory {
  ProcessBytes live;                 ///< of the process that has the most
  std::uint64_t resident_bytes = 0;  ///< of that one
  std::uint64_t limit_bytes = 0;
};

/// Why a look at a process's objects failed.
struct WhyNoHolders {
  std::string reason;
  std::string remedy;
};

/// What the guard heap saw in all processes of a program.
struct ProgramReport {
  bool partial = false;       ///< the program has not ended
  bool asks_verdict = false;  ///< so far, though it is partial
  Inquiry* inquiry = nullptr;
  std::optional<PresentMemory> present;
  std::vector<TestMemory> tests;
  Words summary_of_tests;
  int pid = 0;
  int wait_status = 0;
  int signal_from_outside = 0;  ///< the last that memprobe itself was sent
  bool timed_out = false;
  std::vector<ProgramFault> faults;
  std::vector<ProcessMemory> memory;  ///< the one that matters most comes first
  std::vector<Copier> copiers;        ///< the first few
  JobMemory job;
  std::vector<JobGrowth> job_growth;
  std::uint64_t freed_heap_bytes = 0;  ///< as in ProgramState
  Words counted_devices;               ///< by space
  Words uncounted_types;               ///< of device, on which a tensor has had data
  bool had_full_site_table = false;
  ProcessBytes peak_live;
  std::vector<DevicePeak> device_peaks;
  std::uint64_t pinned_bytes = 0;
  std::uint64_t pinned_rounding_bytes = 0;
  ProcessBytes resident_at_exit;  ///< the highest, of a process that then had that record
  std::optional<Shortage> shortage;
  std::optional<Misalignment> misalignment;
  std::optional<Peak> peak;
  std::optional<Refusal> refusal;
  int killed_for_memory = 0;  ///< a pid
  bool missed_activations = false;
  std::uint32_t prefetch_factor = 0;  ///< the highest of any DataLoader with workers that a look has met
  std::uint64_t watched_processes = 0;
  std::uint64_t unheard_processes = 0;
  std::uint64_t unset_processes = 0;
  std::uint64_t running_processes = 0;  ///< watched ones that outlived the command
  std::uint64_t guarded_tensors = 0;
  std::uint64_t guarded_blocks = 0;
  std::uint64_t canary_only_tensors = 0;
  std::uint64_t canary_only_blocks = 0;
  std::uint64_t refused_blocks = 0;
  std::uint64_t unredirected_processes = 0;
  std::uint64_t unreadable_pythons = 0;
  std::uint64_t skipped_counts = 0;
  std::uint64_t lost_batches = 0;  ///< that were sent, and did not arrive
  std::optional<WhyNoHolders> why_no_holders;
  std::uint64_t privileged_programs = 0;
  std::string privileged_program;
  Words unwatched;  ///< processes that loaded LibTorch without the preloaded library
  bool complained_of_alignment = false;
  std::uint64_t undelivered_faults = 0;
  std::uint64_t lost_calls = 0;
  std::uint64_t device_allocations = 0;
  std::uint64_t cached_device_tensors = 0;
  std::uint64_t unjudged_processes = 0;  ///< for lack of time
  std::uint64_t passed_over_blocks = 0;
  double seconds = 0;
  double guard_seconds = 0;
  std::string slowest_library;
  std::string proof_failure;
  std::string torch_version;
  std::string recording;
  SimulationReport simulation;

  [[nodiscard]] bool has_verdict() const { return !partial || asks_verdict; }
};

struct SimulatedRun {
  FitTrial trial;
  ProgramReport seen;
  std::string output_tail;
};

/// By block serial.
using BlockNames = std::map<std::uint64_t, NamedBlock>;

/// All that the supervisor saw of one case.
struct Observation {
  ProcessReport process;
  DetectorReport detector;
  Evidence evidence;
  std::vector<Fault> faults;
  std::optional<ProgramReport> program;
  // Under `--side both`, one of these is set once the first run has ended.
  std::optional<ProgramReport> second_run;
  std::string why_no_second_run;
  std::vector<SimulatedRun> simulated_runs;
  BlockNames block_names;
  std::vector<Stack> leak_stacks;  ///< one for each of the evidence's sites
};

}  // namespace memprobe
