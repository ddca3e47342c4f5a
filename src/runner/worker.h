#pragma once

#include <memory>
#include <optional>
#include <string>

#include "memprobe/request.h"
#include "os/channel.h"
#include "probes/case.h"
#include "probes/observation.h"
#include "runner/library_cache.h"
#include "runner/process.h"
#include "runner/symbols.h"

namespace memprobe {

struct WorkerSpec {
  WorkerSetup setup;
  Words preloads;  ///< they go before the user's own LD_PRELOAD
  std::map<std::string, std::string> environment;
  Words wrapper;  ///< a tool that starts the worker; it needs a setup that does not fork

  bool fixed_addresses = false;
  bool operator==(const WorkerSpec&) const = default;
};

struct Limits {
  double timeout_seconds = 60;  ///< without a sign of progress
  std::uint64_t max_memory_bytes = UINT64_MAX;
  bool stop_at_fault = true;  ///< false lets the case run on, since the fault may be one to ignore
  bool names_crashes = true;  ///< reading LibTorch's symbols takes a while
};

Limits limits_for(const Case& planned, const Settings& settings);

/// A worker process and its current child. Whatever happens to them becomes an Observation.
class Worker {
 public:
  /// Waits until the libraries are loaded. Throws CannotCheck.
  Worker(const WorkerSpec& spec, Symbolizer& symbolizer);

  [[nodiscard]] const std::string& malloc_library() const { return malloc_library_; }
  /// False once the worker itself is gone.
  [[nodiscard]] bool alive() const { return alive_; }
  /// Whether the next case would be the first of its child.
  [[nodiscard]] bool fresh() const { return !child_ || !child_->used; }

  /// Throws CannotCheck.
  Description describe(const std::string& operator_name);
  /// A child that faulted is ended. Throws CannotCheck when no child can be started.
  Observation run(const Request& request, const Limits& limits);
  /// Ends the current child, if there is one, and returns its wait status.
  int end_child();
  /// Lets a wrapped worker exit, and waits for its tool to finish.
  void close();

 private:
  struct Child {
    pid_t pid = 0;
    Channel channel;
    UniqueFd faults;
    bool used = false;
  };
  class Supervision;

  void start_wrapped(const WorkerSpec& spec);
  void start_child();
  [[nodiscard]] Fault named(const FaultRecord& record, const MemoryMap& map) const;
  void add_valgrind_faults(Observation& seen) const;
  /// The worker's next message; none when it is gone or silent for that long.
  std::optional<Message> hear_from_worker(double timeout_seconds);

  Symbolizer& symbolizer_;
  HeapWatch watch_;
  bool on_gpu_;
  bool wrapped_;
  std::optional<TemporaryFolder> logs_;  ///< valgrind's
  Channel control_;
  std::unique_ptr<Process> process_;
  std::string malloc_library_;
  std::optional<Child> child_;
  bool alive_ = true;
};

}  // namespace memprobe
