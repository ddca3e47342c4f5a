#include "runner/worker.h"

#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <random>

#include "core/errors.h"
#include "core/numbers.h"
#include "core/wire.h"
#include "probes/diagnose.h"
#include "probes/valgrind_log.h"
#include "runner/installation.h"
#include "runner/machine.h"
#include "runner/second_opinions.h"

namespace memprobe {
namespace {

/// Loading gigabytes of libraries from a cold network disk is slow, and is no case's fault.
constexpr double kStartSeconds = 300;
constexpr double kMemoryPollSeconds = 0.02;
/// What a child may use beyond --max-memory for things that are not the case's: stacks, tables, lazy set-up.
constexpr std::uint64_t kMemoryAllowanceBytes = 48 * kMiB;
/// The same for the driver, NVIDIA's libraries and their kernels.
constexpr std::uint64_t kGpuAllowanceBytes = 8192 * kMiB;

/// The same for the shadow memory, quarantine and translated code of valgrind or ASan.
constexpr std::uint64_t kToolAllowanceBytes = 1024 * kMiB;

Command worker_command(const WorkerSpec& spec, std::vector<int> descriptors, std::vector<UniqueFd>& preload_files) {
  Command command{.arguments = spec.wrapper,
                  .environment = spec.environment,
                  .descriptors = std::move(descriptors),
                  .fixed_addresses = spec.fixed_addresses};
  command.arguments.push_back(helper_path("memprobe-worker"));
  for (const char* name : {"OMP_NUM_THREADS", "MKL_NUM_THREADS"})
    command.environment[name] = std::to_string(spec.setup.threads);
  Words preloads = spec.preloads;
  for (std::string& preload : preloads) {
    if (preload.find_first_of(" :") == std::string::npos) continue;  // LD_PRELOAD has no way to quote these
    const int fd = preload_files.emplace_back(open_regular_file(preload)).get();
    preload = fmt::format("/proc/self/fd/{}", kControlFd + command.descriptors.size());
    command.descriptors.push_back(fd);
  }
  if (!preloads.empty())
    command.environment["LD_PRELOAD"] = join(preloads, ":") + ":" + environment_variable("LD_PRELOAD");
  return command;
}

std::uint64_t status_bytes(pid_t pid, const char* key) {
  return keyed_number(read_file(fmt::format("/proc/{}/status", pid)).value_or(""), key).value_or(0);
}

std::uint64_t anonymous_bytes(pid_t pid) { return status_bytes(pid, "RssAnon"); }

/// With less room than this, a thread's stack or a library's pool may have been refused.
bool lacks_address_space(pid_t pid) {
  const auto limit = address_space_limit_bytes();
  return limit && status_bytes(pid, "VmSize") + 64 * kMiB > *limit;
}

}  // namespace

Limits limits_for(const Case& planned, const Settings& settings) {
  const Program* program = program_of(planned.work);
  return {timeout_seconds(planned, settings),
          program != nullptr ? program->max_memory_bytes : settings.max_memory_bytes, settings.ignore.empty()};
}

/// Watches one request until the child answers, dies or has to be stopped.
class Worker::Supervision {
 public:
  Supervision(Worker& worker, const Limits& limits)
      : worker_(worker),
        child_(*worker.child_),
        limits_(limits),
        deadline_(seconds_from_now(worker.on_gpu_ ? kStartSeconds : limits.timeout_seconds)) {
    seen_.on_gpu = worker.on_gpu_;
    seen_.watch = worker.watch_;
  }

  Observation watch() {
    while (!ending_) {
      const auto ready = worker_.process_->wait_readable(
          {child_.faults.get(), child_.channel.fd(), worker_.control_.fd()}, std::min(deadline_, next_memory_poll_));
      // A heartbeat from before a fault must not be taken for one after it.
      if (ready && *ready <= 1) read_messages();
      if (ready == 0) read_fault();
      if (ready == 2) ending_ = asked_where_ ? Ending::timed_out : Ending::died;
      if (!ending_ && Clock::now() >= next_memory_poll_) poll_memory();
      if (!ending_ && !ready && Clock::now() >= deadline_) pass_deadline();
    }
    seen_.ending = *ending_;
    return std::move(seen_);
  }

  [[nodiscard]] std::optional<Description>& description() { return description_; }

 private:
  void read_fault() {
    FaultRecord record;
    if (recv(child_.faults.get(), &record, sizeof record, 0) != sizeof record) {
      child_.faults = {};
      return;
    }
    const auto started = Clock::now();
    const bool wants_names =
        limits_.names_crashes || (record.kind == FaultKind::guard_page && record.access == Access::read);
    seen_.faults.push_back(wants_names ? worker_.named(record, MemoryMap(child_.pid)) : Fault{record});
    seen_.lacked_address_space = lacks_address_space(child_.pid);
    deadline_ += Clock::now() - started;
    send(child_.faults.get(), "", 1, MSG_NOSIGNAL);
    // The rest of the run only serves to name the block, which is not worth a long wait.
    if (limits_.stop_at_fault && record.kind == FaultKind::guard_page && !stopping_) {
      stopping_ = true;
      deadline_ = std::min(deadline_, seconds_from_now(1 + 2 * seconds_since(started_)));
    }
  }

  void read_messages() {
    if (child_.channel.fd() < 0) return;
    const bool open = child_.channel.read_available();
    while (const auto bytes = child_.channel.next()) {
      std::visit([this](auto&& message) { take(std::forward<decltype(message)>(message)); }, decode_message(*bytes));
    }
    if (!open) child_.channel = {};
  }

  template <typename T>
  void take(T message) {
    if constexpr (std::is_same_v<T, Heartbeat>) {
      if (stopping_) ending_ = Ending::stopped;
      if (!asked_where_) deadline_ = seconds_from_now(limits_.timeout_seconds);
    } else if constexpr (std::is_same_v<T, OutputBlock>) {
      seen_.output_names.emplace(message.serial, message.name);
    } else if constexpr (std::is_same_v<T, Description>) {
      description_ = std::move(message);
      ending_ = Ending::finished;
    } else if constexpr (std::is_constructible_v<Evidence, T>) {
      if constexpr (std::is_same_v<T, LeakEvidence>) name_sites(message);
      seen_.evidence = std::move(message);
      ending_ = asked_where_ ? Ending::timed_out : Ending::finished;
    }
  }

  void name_sites(const LeakEvidence& evidence) {
    if (evidence.sites.empty()) return;
    const MemoryMap map(child_.pid);
    for (const LeakSite& site : evidence.sites) seen_.leak_stacks.push_back(worker_.symbolizer_.name(site.stack, map));
  }

  void poll_memory() {
    next_memory_poll_ = seconds_from_now(kMemoryPollSeconds);
    if (!inherited_bytes_)
      inherited_bytes_ = child_.pid == worker_.process_->pid() ? 0 : anonymous_bytes(worker_.process_->pid());
    std::uint64_t allowance = worker_.on_gpu_ ? kGpuAllowanceBytes : kMemoryAllowanceBytes;
    if (worker_.watch_ == HeapWatch::valgrind || worker_.watch_ == HeapWatch::asan)
      allowance = kToolAllowanceBytes + limits_.max_memory_bytes / 4;
    const std::uint64_t allowed = saturating_add(limits_.max_memory_bytes, *inherited_bytes_ + allowance);
    if (anonymous_bytes(child_.pid) > allowed) ending_ = Ending::over_memory;
  }

  void pass_deadline() {
    if (stopping_ || asked_where_) {
      ending_ = stopping_ ? Ending::stopped : Ending::timed_out;
      return;
    }
    asked_where_ = true;
    syscall(SYS_tgkill, child_.pid, child_.pid, kStuckSignal);
    deadline_ = seconds_from_now(0.5);
  }

  Worker& worker_;
  Child& child_;
  const Limits& limits_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point deadline_;
  Clock::time_point next_memory_poll_ = seconds_from_now(kMemoryPollSeconds);
  std::optional<std::uint64_t> inherited_bytes_;
  bool stopping_ = false;
  bool asked_where_ = false;
  std::optional<Ending> ending_;
  Observation seen_;
  std::optional<Description> description_;
};

Worker::Worker(const WorkerSpec& spec, Symbolizer& symbolizer)
    : symbolizer_(symbolizer), watch_(spec.setup.watch), on_gpu_(spec.setup.gpu >= 0), wrapped_(!spec.wrapper.empty()) {
  if (!wrapped_) {
    auto [ours, theirs] = socket_pair(SOCK_STREAM);
    control_ = Channel(std::move(ours));
    std::vector<UniqueFd> preload_files;
    Command command = worker_command(spec, {theirs.get()}, preload_files);
    if (watch_ == HeapWatch::valgrind) {
      const Words valgrind = valgrind_command(logs_.emplace(temporary_path() / "memprobe-").path());
      command.arguments.insert(command.arguments.begin(), valgrind.begin(), valgrind.end());
      command.environment.insert({{"TMPDIR", logs_->path()}, {"OMP_WAIT_POLICY", "passive"}, {"LD_PRELOAD", ""}});
    }
    process_ = std::make_unique<Process>(command);
  } else {
    start_wrapped(spec);
  }
  const auto answer = control_.send(encode(spec.setup)) ? hear_from_worker(kStartSeconds) : std::nullopt;
  if (const auto* ready = answer ? std::get_if<Ready>(&*answer) : nullptr) {
    malloc_library_ = ready->malloc_library;
    return;
  }
  if (const auto* trouble = answer ? std::get_if<Trouble>(&*answer) : nullptr) throw CannotCheck(trouble->reason);
  const auto status = process_->wait_exit(seconds_from_now(1));
  throw CannotCheck(
      fmt::format("the worker {} while it loaded its libraries{}{}", status ? describe_wait_status(*status) : "hung",
                  status == W_EXITCODE(0, SIGKILL) ? kWhyKilled : "", last_words(process_->take_output())));
}

void Worker::start_wrapped(const WorkerSpec& spec) {
  const std::string name = fmt::format("memprobe-{}-{:08x}", getpid(), std::random_device()());
  const UniqueFd listener = listen_at(name);
  std::vector<UniqueFd> no_preload;
  Command command = worker_command(spec, {}, no_preload);
  command.arguments.push_back(name);
  process_ = std::make_unique<Process>(command);
  for (const auto deadline = seconds_from_now(kStartSeconds); control_.fd() < 0;) {
    if (process_->wait_readable({listener.get()}, seconds_from_now(0.02))) {
      control_ = Channel(accept_own(listener));
    } else if (const auto status = process_->wait_exit(Clock::now()); status || Clock::now() > deadline) {
      throw CannotCheck(fmt::format("it {} without starting the worker{}",
                                    status ? describe_wait_status(*status) : "hung",
                                    last_words(process_->take_output())));
    }
  }
}

void Worker::close() {
  child_.reset();
  alive_ = false;
  process_->wait_exit(seconds_from_now(kStartSeconds));
}

std::optional<Message> Worker::hear_from_worker(double timeout_seconds) {
  const auto deadline = seconds_from_now(timeout_seconds);
  while (alive_) {
    if (const auto bytes = control_.next()) return decode_message(*bytes);
    alive_ = process_->wait_readable({control_.fd()}, deadline) && control_.read_available();
  }
  return std::nullopt;
}

void Worker::start_child() {
  auto [channel, their_channel] = socket_pair(SOCK_STREAM);
  auto [faults, their_faults] = socket_pair(SOCK_SEQPACKET);
  const bool sent = control_.send_sockets({std::move(their_channel), std::move(their_faults)});
  const auto answer = sent ? hear_from_worker(kStartSeconds) : std::nullopt;
  const auto* started = answer ? std::get_if<ChildStarted>(&*answer) : nullptr;
  if (started == nullptr) {
    alive_ = false;
    const auto* trouble = answer ? std::get_if<Trouble>(&*answer) : nullptr;
    throw CannotCheck(trouble != nullptr ? trouble->reason : "the worker was killed between two cases");
  }
  child_ = Child{started->pid, Channel(std::move(channel)), std::move(faults)};
}

int Worker::end_child() {
  if (!child_) return 0;
  if (child_->pid == process_->pid() && !wrapped_) {
    const int status = process_->end();
    child_.reset();
    alive_ = false;
    return status;
  }
  // Once the worker has reported the end, the id may be another process's.
  if (alive_ && !process_->wait_readable({control_.fd()}, Clock::now())) kill(child_->pid, SIGKILL);
  child_.reset();
  const auto answer = hear_from_worker(kStartSeconds);
  const auto* ended = answer ? std::get_if<ChildEnded>(&*answer) : nullptr;
  alive_ = ended != nullptr;
  return alive_ ? ended->wait_status : process_->wait_exit(seconds_from_now(1)).value_or(W_EXITCODE(0, SIGKILL));
}

Fault Worker::named(const FaultRecord& record, const MemoryMap& map) const {
  const auto name = [&](const RawStack& raw) {
    return symbolizer_.name(std::span(raw.frames).first(std::min<std::size_t>(raw.depth, raw.frames.size())), map);
  };
  return {record, name(record.stack), name(record.block.allocated_at), name(record.block.freed_at)};
}

/// The worker has seen valgrind catch its planted reads, and finding them here proves the way from valgrind to us. A
/// child is replaced after a fault, so every other error in its log is this case's.
void Worker::add_valgrind_faults(Observation& seen) const {
  constexpr std::size_t kMaxFaults = 32;
  ValgrindLog log =
      parse_valgrind_log(read_file(logs_->path() / fmt::format("{}.xml", child_->pid), 64 * kMiB).value_or(""));
  // An access that ends the process is told by its signal.
  if (!log.faults.empty() && !seen.faults.empty() && seen.faults[0].record.has_address &&
      log.faults.back().block.serial == 0 && log.faults.back().kind == FaultKind::access)
    log.faults.pop_back();
  log.faults.resize(std::min(log.faults.size(), kMaxFaults));
  const MemoryMap map(seen.ending == Ending::finished ? child_->pid : process_->pid());
  for (std::size_t i = 0; i < log.faults.size(); ++i)
    seen.faults.insert(seen.faults.begin() + static_cast<std::ptrdiff_t>(i), named(log.faults[i], map));
  if (!std::holds_alternative<OperatorEvidence>(seen.evidence) || !seen.faults.empty()) return;
  if (!log.unexplained.empty())
    seen.evidence = Trouble{"valgrind reported an error that was not understood: " + log.unexplained};
  if (!log.saw_proof)
    seen.evidence = Trouble{"valgrind's log lacks the faults that were planted to prove it; is TMPDIR full?"};
}

Description Worker::describe(const std::string& operator_name) {
  if (!child_) start_child();
  static_cast<void>(child_->channel.send(encode(DescribeRequest{operator_name})));
  const Limits limits{.timeout_seconds = kStartSeconds};
  Supervision supervision(*this, limits);
  supervision.watch();
  if (supervision.description()) return std::move(*supervision.description());
  const int status = end_child();
  throw CannotCheck(fmt::format("the worker {} while it looked up {}{}", describe_wait_status(status), operator_name,
                                last_words(process_->take_output())));
}

Observation Worker::run(const Request& request, const Limits& limits) {
  if (!child_) start_child();
  child_->used = true;
  static_cast<void>(child_->channel.send(encode(request)));  // a child that is gone is noticed below
  Observation seen;
  try {
    seen = Supervision(*this, limits).watch();
  } catch (const CannotCheck& error) {
    seen.evidence = Trouble{error.what()};
  }
  if (logs_) add_valgrind_faults(seen);
  if (seen.ending != Ending::finished || !seen.faults.empty() || std::holds_alternative<Trouble>(seen.evidence))
    seen.wait_status = end_child();
  seen.output_tail = process_->take_output();
  return seen;
}

}  // namespace memprobe
