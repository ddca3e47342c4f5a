#pragma once

#include <functional>
#include <optional>

#include "common/protocol/channel.h"
#include "supervisor/process/call_clock.h"
#include "supervisor/process/symbols.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Loading gigabytes of libraries from a cold network disk is slow, and is no case's fault.
inline constexpr double kStartSeconds = 300;

/// A process that runs cases, and the supervisor's ends of its sockets.
struct CaseProcess {
  pid_t pid = 0;
  Channel channel;
  UniqueFd faults;  ///< none for one that has no fault handler
  Message (*decode)(std::string_view) = nullptr;
};

/// Watches a process for messages, faults, output, memory and time, until it answers, dies or has to be stopped.
class ProcessWatch {
 public:
  /// `target` is `started` itself or its child. When it is a child, `end_fd` turns readable as it ends.
  ProcessWatch(Process& started, CaseProcess& target, int end_fd, const Limits& limits, Symbolizer& symbolizer);

  [[nodiscard]] Wakeup wakeup() const;
  /// Takes in what has happened, without waiting. The process is left as it is.
  std::optional<Observation> advance();

 private:
  std::optional<FaultRecord> receive_fault();
  void take_fault(const FaultRecord& record);
  void read_messages();
  void take_message(Message message);
  void tick();
  [[nodiscard]] bool is_over_memory();
  void pass_timeout();

  Process& started_;
  CaseProcess& target_;
  int end_fd_;
  Symbolizer& symbolizer_;
  Observation seen_;
  CallClock clock_;
  Clock::time_point began_ = Clock::now();
  Clock::time_point next_tick_ = seconds_from_now(CallClock::kTickSeconds);
  double allowed_seconds_ = kStartSeconds;  ///< on `clock_`
  std::optional<std::uint64_t> inherited_bytes_;
  int step_ = -1;
  bool stopping_ = false;
  bool asked_where_ = false;
  std::optional<Ending> ending_;
};

/// The record, with names for its addresses.
Fault named_fault(const FaultRecord& record, const MemoryMap& map, Symbolizer& symbolizer);

}  // namespace memprobe
