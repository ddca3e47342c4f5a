#pragma once

#include <memory>
#include <optional>
#include <string>

#include "supervisor/process/installation.h"
#include "supervisor/process/process_watch.h"
#include "supervisor/process/worker_spec.h"

namespace memprobe {

/// The supervisor's side of a worker process and its current child. It runs one request at a time and does not wait:
/// its owner polls for `wakeup()`, and then calls `advance()`.
class WorkerHandle {
 public:
  /// Starts the process, which goes on to load its libraries. Throws CannotCheck.
  WorkerHandle(WorkerSpec spec, Symbolizer& symbolizer);

  /// The request goes out once there is a child for it.
  void start(Request request, const Limits& limits);
  [[nodiscard]] Wakeup wakeup() const;
  /// Gives what was seen of the request once that is over. A child that faulted is ended first.
  /// Throws CannotCheck when the worker or a child cannot be started.
  std::optional<Observation> advance();

  /// These two wait, for work that has nothing else to do meanwhile. They throw as `advance` does.
  Observation run(Request request, const Limits& limits);
  const std::string& malloc_library();

  /// Ends the current child, so that the next request gets a new one.
  void drop_child();
  /// Lets a worker under a tool exit. `advance` gives an empty observation once the tool has finished.
  void close();

  [[nodiscard]] bool alive() const { return state_ != State::gone; }
  [[nodiscard]] bool loading() const { return state_ == State::loading; }
  /// Why the worker did not get as far as serving requests.
  [[nodiscard]] const std::optional<Trouble>& start_failure() const { return start_failure_; }
  /// Whether the next case would be the first of its child.
  [[nodiscard]] bool fresh() const { return !child_used_; }

  /// For reading a tool's log: where that is, which child ran last, and names for the addresses in it.
  [[nodiscard]] const fs::path& tool_folder() const { return tool_folder_->path(); }
  [[nodiscard]] pid_t child_pid() const { return child_.pid; }
  [[nodiscard]] std::vector<Fault> named(const std::vector<FaultRecord>& records) const;

 private:
  enum class State { connecting, loading, childless, forking, idle, running, reaping, closing, gone };

  void enter(State state);
  void step();
  void accept_connection();
  void send_setup();
  /// The worker's next message. None when there is none yet; an empty Evidence when it is gone or too slow.
  std::optional<Message> next_message();
  void finish_loading(const Message& message);
  [[noreturn]] void fail_to_start(const Trouble& trouble);
  void ask_for_child();
  void adopt_child(const Message& message);
  void send_request();
  void finish_request(Observation seen);
  void finish_reaping(const Message& message);

  WorkerSpec spec_;
  Symbolizer& symbolizer_;
  std::optional<TemporaryFolder> tool_folder_;
  UniqueFd listener_;
  Channel control_;
  std::unique_ptr<Process> process_;
  State state_ = State::connecting;
  Clock::time_point deadline_ = seconds_from_now(kStartSeconds);  ///< for leaving the state
  std::optional<Trouble> start_failure_;
  std::string malloc_library_;

  CaseProcess child_;
  bool child_used_ = false;
  std::optional<std::pair<Request, Limits>> request_;  ///< until it is sent
  bool request_is_first_ = false;
  std::optional<ProcessWatch> watch_;
  std::optional<Observation> seen_;  ///< until it is handed over
};

}  // namespace memprobe
