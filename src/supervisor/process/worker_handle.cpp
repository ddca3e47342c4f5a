#include "supervisor/process/worker_handle.h"

#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cassert>
#include <csignal>
#include <random>

#include "common/base/errors.h"
#include "common/protocol/wire.h"
#include "supervisor/verdict/diagnose.h"

namespace memprobe {
namespace {

/// No descriptor tells that a tool has exited, so it is asked this often.
constexpr double kExitPollSeconds = 0.01;
/// From a process closing its socket to its wait status.
constexpr double kExitSeconds = 1;

const Trouble* trouble_in(const Message& message) { return std::get_if<Trouble>(std::get_if<Evidence>(&message)); }

}  // namespace

WorkerHandle::WorkerHandle(WorkerSpec spec, Symbolizer& symbolizer) : spec_(std::move(spec)), symbolizer_(symbolizer) {
  const std::string folder = spec_.tool.empty() ? "" : tool_folder_.emplace(temporary_path() / "memprobe-").path();
  if (spec_.connects_by_name) {
    const std::string name = fmt::format("memprobe-{}-{:08x}", getpid(), std::random_device()());
    listener_ = listen_at(name);
    process_ = start_worker(spec_, {}, name, folder);
    return;
  }
  auto [ours, theirs] = socket_pair(SOCK_STREAM);
  control_ = Channel(std::move(ours));
  process_ = start_worker(spec_, theirs, "", folder);
  theirs = {};
  send_setup();
}

void WorkerHandle::start(Request request, const Limits& limits) {
  assert(!request_ && !watch_ && !seen_);
  request_.emplace(std::move(request), limits);
}

Wakeup WorkerHandle::wakeup() const {
  if (watch_) return watch_->wakeup();
  if (state_ == State::connecting || state_ == State::closing)
    return {{listener_.get(), process_->output_fd()}, seconds_from_now(kExitPollSeconds)};
  return {{control_.fd(), process_->output_fd()}, deadline_};
}

std::optional<Observation> WorkerHandle::advance() {
  if (!watch_) process_->read_output();
  for (State before = state_;; before = state_) {
    step();
    if (seen_ && state_ != State::reaping && state_ != State::closing) break;
    if (state_ == before) return std::nullopt;
  }
  seen_->process.output_tail = process_->take_output();
  return std::exchange(seen_, std::nullopt);
}

Observation WorkerHandle::run(Request request, const Limits& limits) {
  start(std::move(request), limits);
  return wait_until_done(*this);
}

const std::string& WorkerHandle::malloc_library() {
  for (advance(); state_ == State::loading; advance()) wait_for(wakeup());
  return malloc_library_;
}

void WorkerHandle::enter(State state) {
  state_ = state;
  deadline_ = seconds_from_now(kStartSeconds);
}

void WorkerHandle::step() {
  const auto on_message = [this](void (WorkerHandle::*take)(const Message&)) {
    if (const auto message = next_message()) (this->*take)(*message);
  };
  switch (state_) {
    case State::connecting: return accept_connection();
    case State::loading: return on_message(&WorkerHandle::finish_loading);
    case State::childless: return request_ ? ask_for_child() : void();
    case State::forking: return on_message(&WorkerHandle::adopt_child);
    case State::idle: return request_ ? send_request() : void();
    case State::running:
      if (auto seen = watch_->advance()) finish_request(std::move(*seen));
      return;
    case State::reaping: return on_message(&WorkerHandle::finish_reaping);
    case State::closing:
      if (process_->exit_status() || Clock::now() > deadline_) enter(State::gone);
      return;
    case State::gone:
      if (request_) throw CannotCheck(Obstacle::busy_machine, "the worker was killed between two cases");
  }
}

void WorkerHandle::accept_connection() {
  if (is_readable(listener_.get())) control_ = Channel(accept_own(listener_));
  if (control_.fd() >= 0) {
    listener_ = {};
    send_setup();
  } else if (const auto status = process_->exit_status(); status || Clock::now() > deadline_) {
    fail_to_start({Obstacle::detector_failed,
                   fmt::format("it {} without starting the worker{}", status ? describe_wait_status(*status) : "hung",
                               describe_last_output(process_->take_output()))});
  }
}

void WorkerHandle::send_setup() {
  static_cast<void>(control_.send(encode(spec_.setup)));  // a worker that is gone is noticed when it does not answer
  enter(State::loading);
}

std::optional<Message> WorkerHandle::next_message() {
  const bool open = control_.read_available();
  if (const auto bytes = control_.next()) return decode_message(*bytes);
  return open && Clock::now() < deadline_ ? std::nullopt : std::optional<Message>(Evidence());
}

void WorkerHandle::finish_loading(const Message& message) {
  if (const auto* ready = std::get_if<Ready>(&message)) {
    malloc_library_ = ready->malloc_library;
    return enter(State::childless);
  }
  if (const Trouble* trouble = trouble_in(message)) fail_to_start(*trouble);
  const auto status = process_->wait_exit(seconds_from_now(kExitSeconds));
  if (const auto trouble = status ? ended_from_outside(*status) : std::nullopt) fail_to_start(*trouble);
  const auto& extensions = spec_.setup.extensions;
  const bool suspects_library = status && WIFSIGNALED(*status) && !extensions.empty() && extensions[0].from_user;
  fail_to_start(
      {Obstacle::failed,
       fmt::format(
           "the worker {} while it loaded {}{}{}", status ? describe_wait_status(*status) : "hung",
           spec_.setup.libraries.empty() ? "its libraries" : "torch " + spec_.setup.torch_version,
           suspects_library ? " and the --load libraries, one of which may have been built for another PyTorch" : "",
           describe_last_output(process_->take_output()))});
}

void WorkerHandle::fail_to_start(const Trouble& trouble) {
  start_failure_ = trouble;
  process_->end();
  enter(State::gone);
  throw CannotCheck(trouble);
}

void WorkerHandle::ask_for_child() {
  auto request = std::exchange(request_, std::nullopt);  // it is dropped if there are no sockets to be had
  auto [channel, their_channel] = socket_pair(SOCK_STREAM);
  auto [faults, their_faults] = socket_pair(SOCK_SEQPACKET);
  request_ = std::move(request);
  child_ = {0, Channel(std::move(channel)), std::move(faults), decode_message};
  enter(control_.send_sockets({std::move(their_channel), std::move(their_faults)}) ? State::forking : State::gone);
}

void WorkerHandle::adopt_child(const Message& message) {
  const auto* started = std::get_if<ChildStarted>(&message);
  child_.pid = started != nullptr ? started->pid : 0;
  enter(started != nullptr ? State::idle : State::gone);
  if (const Trouble* trouble = trouble_in(message)) throw CannotCheck(*trouble);
}

void WorkerHandle::send_request() {
  auto [request, limits] = *std::exchange(request_, std::nullopt);
  request_is_first_ = !child_used_;
  child_used_ = child_used_ || !std::holds_alternative<DescribeRequest>(request);
  // A finding is always confirmed in a new child, so only its first case has to record where blocks come from. Where no
  // heap is watched, that costs nothing.
  if (auto* call = std::get_if<OperatorRequest>(&request))
    call->trace = request_is_first_ || (spec_.setup.gpu >= 0 && spec_.setup.back_end.empty());
  static_cast<void>(child_.channel.send(encode(request)));  // a child that is gone is noticed by the watch
  watch_.emplace(*process_, child_, control_.fd(), limits, symbolizer_);
  enter(State::running);
}

void WorkerHandle::finish_request(Observation seen) {
  watch_.reset();
  seen.process.alone = request_is_first_;
  seen.process.on_gpu = spec_.setup.gpu >= 0;
  seen.process.on_back_end = !spec_.setup.back_end.empty();
  seen.process.malloc_library = malloc_library_;
  const bool reusable =
      seen.process.ending == Ending::finished && seen.faults.empty() && !std::holds_alternative<Trouble>(seen.evidence);
  seen_ = std::move(seen);
  enter(State::idle);
  if (!reusable) drop_child();
}

void WorkerHandle::drop_child() {
  if (state_ != State::idle) return;
  child_used_ = false;
  // Once the worker has reported the end, the id may be another process's.
  if (!is_readable(control_.fd())) kill(child_.pid, SIGKILL);
  child_ = {.pid = child_.pid};
  enter(State::reaping);
  if (spec_.setup.forks || !spec_.tool.empty()) return;
  const int status = process_->end();
  if (seen_) seen_->process.wait_status = status;
  enter(State::gone);
}

void WorkerHandle::finish_reaping(const Message& message) {
  const auto* ended = std::get_if<ChildEnded>(&message);
  const int status = ended != nullptr
                         ? ended->wait_status
                         : process_->wait_exit(seconds_from_now(kExitSeconds)).value_or(W_EXITCODE(0, SIGKILL));
  if (seen_) seen_->process.wait_status = status;
  enter(ended != nullptr ? State::childless : State::gone);
}

void WorkerHandle::close() {
  child_ = {};
  seen_.emplace();
  enter(State::closing);
}

std::vector<Fault> WorkerHandle::named(const std::vector<FaultRecord>& records) const {
  if (records.empty()) return {};
  // A child that has ended had the worker's libraries, in the same places.
  const MemoryMap map(state_ == State::idle ? child_.pid : process_->pid());
  std::vector<Fault> faults;
  faults.reserve(records.size());
  for (const FaultRecord& record : records) faults.push_back(named_fault(record, map, symbolizer_));
  return faults;
}

}  // namespace memprobe
