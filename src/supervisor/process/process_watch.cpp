#include "supervisor/process/process_watch.h"

#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "supervisor/process/machine.h"

namespace memprobe {
namespace {

/// For a hung process to say where it is.
constexpr double kAnswerSeconds = 0.5;

/// How long to wait for a process that the machine does not let run.
double patience_seconds(const Limits& limits) { return 20 + 10 * limits.timeout_seconds; }

std::uint64_t status_bytes(pid_t pid, const char* key) {
  return keyed_number(read_file(fmt::format("/proc/{}/status", pid)).value_or(""), key).value_or(0);
}

/// A limit of the machine that explains the fault better than the code does.
std::optional<Trouble> limit_behind(const FaultRecord& record, pid_t pid) {
  constexpr std::uint64_t kRoomBytes = 64 * kMiB;  // with less, a thread's stack or a library's pool may be refused
  if (const auto limit = address_space_limit_bytes(); limit && status_bytes(pid, "VmSize") + kRoomBytes > *limit)
    return Trouble{Obstacle::failed, "the process ended with its address space nearly used up"};
  if (const auto limit = record.stack_overflow ? small_stack_limit_bytes() : std::nullopt)
    return Trouble{Obstacle::failed, "the stack overflowed, and ulimit -s allows it only " + describe_size(*limit)};
  return std::nullopt;
}

}  // namespace

Fault named_fault(const FaultRecord& record, const MemoryMap& map, Symbolizer& symbolizer) {
  const auto name = [&](const RawStack& raw) { return symbolizer.name(raw.taken(), map); };
  Fault fault{record, name(record.stack), name(record.block.allocated_at), name(record.block.freed_at)};
  if (record.signal == SIGBUS && record.has_address) {
    const MemoryMap::Place place = map.place_of(record.address);
    fault.mapped_file = place.path;
    std::error_code error;
    const std::uint64_t size_bytes = std::filesystem::file_size(place.path, error);
    if (!error && size_bytes <= place.file_offset) fault.cut_to_bytes = size_bytes;
    const std::filesystem::space_info room = std::filesystem::space(kSharedMemoryFolder, error);
    if (!error && room.available == 0 && place.path.starts_with(kSharedMemoryFolder))
      fault.full_shared_memory_bytes = room.capacity;
  }
  return fault;
}

ProcessWatch::ProcessWatch(Process& started, CaseProcess& target, int end_fd, const Limits& limits,
                           Symbolizer& symbolizer)
    : started_(started),
      target_(target),
      end_fd_(end_fd),
      symbolizer_(symbolizer),
      seen_{.process = {.limits = limits, .began = false}},
      clock_(target.pid) {}

Wakeup ProcessWatch::wakeup() const {
  return {{target_.faults.get(), target_.channel.fd(), end_fd_, started_.output_fd()}, next_tick_};
}

std::optional<Observation> ProcessWatch::advance() {
  // In this order, all that the process sent before it faulted or ended is read first.
  const bool ended = end_fd_ >= 0 ? is_readable(end_fd_) : started_.exit_status().has_value();
  const auto fault = receive_fault();
  started_.read_output();
  try {
    read_messages();
    if (fault) take_fault(*fault);
  } catch (const CannotCheck& error) {
    take_message(error.trouble());
  }
  if (!ending_ && ended) ending_ = asked_where_ ? Ending::timed_out : Ending::died;
  if (!ending_ && Clock::now() >= next_tick_) tick();
  if (!ending_) return std::nullopt;
  seen_.process.ending = *ending_;
  if (step_ == StepStarted::kOnCpu && *ending_ != Ending::finished) seen_.process.failed_on_cpu = true;
  seen_.process.seconds = seconds_since(began_);
  return std::move(seen_);
}

std::optional<FaultRecord> ProcessWatch::receive_fault() {
  if (!is_readable(target_.faults.get())) return std::nullopt;
  FaultRecord record;
  if (recv(target_.faults.get(), &record, sizeof record, 0) == sizeof record) return record;
  target_.faults = {};
  return std::nullopt;
}

void ProcessWatch::take_fault(const FaultRecord& record) {
  const bool wants_names =
      seen_.process.limits.names_crashes || (record.kind == FaultKind::guard_page && record.access != Access::write);
  seen_.faults.push_back(wants_names ? named_fault(record, MemoryMap(target_.pid), symbolizer_) : Fault{record});
  seen_.faults.back().step = step_;
  if (step_ == StepStarted::kOnCpu) seen_.process.failed_on_cpu = true;
  seen_.process.machine_limit = limit_behind(record, target_.pid);
  send(target_.faults.get(), "", 1, MSG_NOSIGNAL);
  // The rest of the run only serves to name the block, which is not worth a long wait.
  if (seen_.process.limits.stop_at_fault && record.kind == FaultKind::guard_page && !stopping_) {
    stopping_ = true;
    allowed_seconds_ = std::min(allowed_seconds_, 1 + 3 * clock_.seconds());
  }
}

void ProcessWatch::read_messages() {
  Channel& channel = target_.channel;
  while (is_readable(channel.fd()) && !ending_) {
    const bool open = channel.read_available();
    while (const auto bytes = channel.next()) take_message(target_.decode(*bytes));
    if (!open) channel = {};
  }
}

void ProcessWatch::take_message(Message message) {
  if (const auto* block = std::get_if<NamedBlock>(&message)) {
    seen_.block_names.emplace(block->serial, *block);
  } else if (const auto* started = std::get_if<StepStarted>(&message)) {
    step_ = started->step;
  } else if (auto* evidence = std::get_if<Evidence>(&message)) {
    if (const auto* leak = std::get_if<LeakEvidence>(evidence); leak != nullptr && !leak->sites.empty()) {
      const MemoryMap map(target_.pid);
      for (const LeakSite& site : leak->sites) seen_.leak_stacks.push_back(symbolizer_.name(site.stack, map));
    }
    seen_.evidence = std::move(*evidence);
    ending_ = asked_where_ ? Ending::timed_out : Ending::finished;
  } else if (stopping_) {
    ending_ = Ending::stopped;
  } else if (!asked_where_) {
    seen_.process.began = true;
    clock_.restart();
    allowed_seconds_ = seen_.process.limits.timeout_seconds;
  }
}

void ProcessWatch::tick() {
  next_tick_ = seconds_from_now(CallClock::kTickSeconds);
  clock_.tick();
  if (is_over_memory()) {
    ending_ = Ending::over_memory;
  } else if (clock_.seconds() >= allowed_seconds_) {
    pass_timeout();
  } else if (clock_.withheld_seconds() >=
             patience_seconds(seen_.process.limits) + (seen_.process.began ? 0 : kStartSeconds)) {
    ending_ = asked_where_ ? Ending::timed_out : Ending::starved;
  }
}

bool ProcessWatch::is_over_memory() {
  if (!inherited_bytes_) inherited_bytes_ = target_.pid == started_.pid() ? 0 : status_bytes(started_.pid(), "RssAnon");
  const Limits& limits = seen_.process.limits;
  return status_bytes(target_.pid, "RssAnon") >
         saturating_add(saturating_add(limits.max_memory_bytes, limits.allowance_bytes), *inherited_bytes_);
}

void ProcessWatch::pass_timeout() {
  if (stopping_ || asked_where_ || !target_.faults) {
    ending_ = stopping_ ? Ending::stopped : Ending::timed_out;
    return;
  }
  asked_where_ = true;
  syscall(SYS_tgkill, target_.pid, target_.pid, kStuckSignal);
  allowed_seconds_ = clock_.seconds() + kAnswerSeconds;
}

}  // namespace memprobe
