#include "supervisor/detectors/guard/fault_listener.h"

#include <fmt/format.h>
#include <sys/socket.h>

#include <cstring>

#include "common/protocol/channel.h"
#include "supervisor/process/installation.h"
#include "supervisor/process/process_watch.h"
#include "supervisor/verdict/cause.h"
#include "supervisor/verdict/python_dump.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxSourceBytes = std::size_t{16} << 20U;

/// The Python stack says the same as the interpreter's frames, and better.
void cut_at_interpreter(Stack& stack) {
  const auto in_interpreter = [](const Frame& frame) {
    return frame.module.starts_with("python") || frame.module.starts_with("libpython");
  };
  const auto below_top = std::find_if_not(
      stack.begin(), stack.end(), [&](const Frame& frame) { return in_interpreter(frame) || is_library_frame(frame); });
  auto end = std::find_if(stack.begin(), stack.end(), in_interpreter);
  if (end < below_top) ++end;  // the interpreter itself made the access
  stack.erase(end, stack.end());
}

/// Leaves out memprobe's own frames, and adds the text of the user's lines.
Stack with_source(Stack stack, pid_t pid) {
  const std::string own_folder = shared_path("python");
  std::erase_if(stack, [&](const Frame& frame) { return frame.file.starts_with(own_folder); });
  for (Frame& frame : stack) {
    const fs::path path = fs::path(fmt::format("/proc/{}/cwd", pid)) / frame.file;
    std::error_code ignored;
    if (!is_users_python_frame(frame) || frame.line == 0 || !fs::is_regular_file(path, ignored)) continue;
    const Words lines = split(read_file(path, kMaxSourceBytes).value_or(""), '\n');
    if (frame.line <= std::ssize(lines)) frame.source = lines[static_cast<std::size_t>(frame.line - 1)];
  }
  return stack;
}

/// That of the first of the threads that runs Python, else that of the oldest thread.
Stack python_stack_of(const std::string& dump, std::initializer_list<std::uint64_t> wanted, pid_t pid) {
  const std::vector<PythonThread> threads = parse_python_dump(dump);
  for (const std::uint64_t id : wanted) {
    for (const PythonThread& thread : threads) {
      if (thread.id == id && !thread.stack.empty()) return with_source(thread.stack, pid);
    }
  }
  return threads.empty() ? Stack() : with_source(threads.back().stack, pid);
}

std::string path_of_torch_cpu(const RawStack& stack, const MemoryMap& map) {
  for (const std::uint64_t address : stack.frames) {
    std::string path = map.place_of(address).path;
    if (path.find("/libtorch_cpu") != std::string::npos) return path;
  }
  return "";
}

bool is_repeat(const ProgramFault& earlier, const ProgramFault& later) {
  const FaultRecord& a = earlier.fault.record;
  const FaultRecord& b = later.fault.record;
  return !a.last && !b.last && a.kind == b.kind && a.access == b.access && a.block.freed == b.block.freed &&
         earlier.fault.stack == later.fault.stack && earlier.place.python_stack == later.place.python_stack &&
         earlier.place.tests == later.place.tests;
}

/// pytest writes `ID (PHASE)`.
Words tests_in(const std::string& variable) {
  return variable.empty() ? Words() : Words{variable.substr(0, variable.rfind(" ("))};
}

}  // namespace

FaultListener::FaultListener(const std::string& socket_name, Symbolizer& symbolizer)
    : listener_(listen_at(socket_name)), symbolizer_(symbolizer) {}

Wakeup FaultListener::wakeup() const {
  Wakeup wakeup{{listener_.get()}};
  for (const Connection& connection : connections_) wakeup.fds.push_back(connection.socket.get());
  return wakeup;
}

void FaultListener::advance() {
  if (UniqueFd peer = is_readable(listener_.get()) ? accept_own(listener_) : UniqueFd())
    connections_.push_back({std::move(peer), ""});
  connections_.remove_if([this](Connection& connection) { return read_from(connection); });
}

bool FaultListener::read_from(Connection& connection) {
  const int fd = connection.socket.get();
  std::string more(sizeof(ProgramFaultRecord) - connection.received.size(), 0);
  const ssize_t count = recv(fd, more.data(), more.size(), MSG_DONTWAIT);
  if (count <= 0) return count == 0 || (errno != EAGAIN && errno != EINTR);
  connection.received.append(more, 0, static_cast<std::size_t>(count));
  if (connection.received.size() < sizeof(ProgramFaultRecord)) return false;
  const auto sent = std::make_unique<ProgramFaultRecord>();
  std::memcpy(sent.get(), connection.received.data(), sizeof *sent);
  ucred peer{};
  socklen_t size = sizeof peer;
  getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  take(*sent, peer.pid);
  send(fd, "", 1, MSG_NOSIGNAL);
  return true;
}

void FaultListener::take(const ProgramFaultRecord& sent, pid_t pid) {
  if (sent.retracts) {
    const auto crash = std::find_if(faults_.rbegin(), faults_.rend(), [&](const ProgramFault& one) {
      return one.place.pid == pid && one.fault.record.kind == FaultKind::signal;
    });
    if (crash != faults_.rend()) faults_.erase(std::prev(crash.base()));
    return;
  }
  const MemoryMap map(pid);
  ProgramFault taken{
      .fault = named_fault(sent.record, map, symbolizer_),
      .place = {.python_stack = python_stack_of(text_in(sent.python_threads), {sent.thread, sent.creator}, pid),
                .python_allocated_at = python_stack_of(text_in(sent.python_allocated_at), {}, pid),
                .python_freed_at = python_stack_of(text_in(sent.python_freed_at), {}, pid),
                .pid = pid,
                .rank = text_in(sent.rank),
                .tests = tests_in(text_in(sent.test))},
      .count = sent.count};
  Fault& fault = taken.fault;
  Stack of_creator = named_fault({.stack = sent.creator_stack}, map, symbolizer_).stack;
  for (Stack* stack : {&fault.stack, &fault.allocated_at, &fault.freed_at, &of_creator}) cut_at_interpreter(*stack);
  if (fault.record.kind == FaultKind::unset_use) fault.stack.clear();  // it is that of unset.py
  taken.operator_name = operator_names_.running_in(fault.stack, path_of_torch_cpu(sent.record.stack, map));
  if (taken.operator_name.empty())
    taken.operator_name = operator_names_.running_in(of_creator, path_of_torch_cpu(sent.creator_stack, map));
  if (taken.operator_name.empty()) taken.operator_name = text_in(sent.operator_name);
  // A loop can fault without end, so a repeat only adds to a count.
  const auto same =
      std::find_if(faults_.begin(), faults_.end(), [&](const ProgramFault& known) { return is_repeat(known, taken); });
  if (same == faults_.end()) return faults_.push_back(std::move(taken));
  same->count += taken.count;
}

}  // namespace memprobe
