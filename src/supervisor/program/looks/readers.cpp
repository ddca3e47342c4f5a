#include "supervisor/program/looks/readers.h"

#include <unistd.h>

#include "common/protocol/packing.h"
#include "supervisor/heap/process_image.h"
#include "supervisor/process/foreground.h"
#include "supervisor/process/machine.h"
#include "supervisor/program/job_processes.h"

namespace memprobe {

namespace heap {
MEMPROBE_MEMBERS(CodePlace, file, function, first_line, line_table)
MEMPROBE_MEMBERS(OwnVariable, name, offset, code, is_freed_quietly)
}  // namespace heap

MEMPROBE_MEMBERS(PathStep, kind, text, entries, is_library_owned, is_of_library_call)
MEMPROBE_MEMBERS(Holding, kind, bytes, used_bytes, blocks, paths, role, variable, has_other_variables, is_young,
                 allows_no_saving)
MEMPROBE_MEMBERS(SiteHoldings, bytes, is_settled, holdings)
MEMPROBE_MEMBERS(RoleRecord, block, bytes, role)
MEMPROBE_MEMBERS(LookRelease, objects, roles)
MEMPROBE_MEMBERS(LookResult, sites, variables, unexplained, trouble, detail)

namespace {

/// The first says that the reader makes progress.
using ReaderMessage = std::variant<std::monostate, LookRelease, LookResult>;

constexpr std::size_t kMostReaders = 4;
constexpr double kMostSilentSeconds = 60;

/// The reader is in the job's cgroup, which may be near its limit. It needs room for its copy of the job's pages at
/// first, and later for its table of objects to double.
bool has_memory_for(std::size_t objects) {
  constexpr std::uint64_t kLeastFreeBytes = 48 << 20;
  constexpr std::uint64_t kDoublingBytesPerObject = 12;
  return free_memory_bytes() > kLeastFreeBytes + kDoublingBytesPerObject * objects;
}

void read_in_child(pid_t pid, const UniqueFd& memory, const LookRequest& request, bool is_held,
                   const Channel& to_parent) {
  constexpr std::size_t kPacesBetweenChecks = 4;
  const auto tell = [&](const ReaderMessage& message) { return to_parent.send(to_bytes(message)); };
  LookControl control{.keep_going = [&, paces = std::size_t{0}](std::size_t objects) mutable {
    return ++paces % kPacesBetweenChecks != 0 || (tell(std::monostate()) && has_memory_for(objects));
  }};
  if (is_held) control.release = tell;
  tell(has_memory_for(0) ? look_at(heap::ProcessImage(pid, memory), request, control)
                         : LookResult{.trouble = LookTrouble::no_memory});
}

/// What would allow it.
std::string remedy_for(pid_t pid) {
  const std::string scope(trim(read_file("/proc/sys/kernel/yama/ptrace_scope").value_or("")));
  const Words users = split(keyed_text(process_file(pid, "status"), "Uid").value_or(""), '\t');
  const std::string capability = "give memprobe CAP_SYS_PTRACE, as docker run --cap-add SYS_PTRACE does";
  if (users[0] != std::to_string(getuid())) return "It has changed its user; " + capability;
  if (scope == "2") return "Set the sysctl kernel.yama.ptrace_scope to 1, or " + capability;
  if (scope == "3") return "The sysctl kernel.yama.ptrace_scope is 3, and must be 1 or lower after the next boot";
  return "To allow it, " + capability;
}

void end_order(Readers::Order& order, LookResult result) {
  order.finish(std::move(result));
  if (order.release) std::exchange(order.release, nullptr)({});
}

}  // namespace

void Readers::add(Order order) {
  waiting_.push_back(std::move(order));
  start_those_due();
}

Wakeup Readers::wakeup() const {
  Wakeup wakeup;
  for (const Running& reader : running_) wakeup.add({{reader.child->channel().fd()}, seconds_from_now(1)});
  return wakeup;
}

bool Readers::is_reading(pid_t pid) const {
  return std::ranges::any_of(running_, [&](const Running& reader) { return reader.order.pid == pid; });
}

void Readers::start(Order order) {
  const std::optional<LookRequest> request = order.plan();
  if (!request) return end_order(order, {});
  const UniqueFd memory = open_memory_of(order.pid);
  if (!memory && (errno == EACCES || errno == EPERM))
    return end_order(order, {.trouble = LookTrouble::not_permitted, .detail = remedy_for(order.pid)});
  if (!memory) return end_order(order, {.trouble = LookTrouble::failed});
  auto child = std::make_unique<ForkedChild>([&](const Channel& to_parent) {
    read_in_child(order.pid, memory, *request, order.release != nullptr, to_parent);
  });
  running_.push_back({std::move(order), std::move(child)});
}

void Readers::start_those_due() {
  for (auto next = waiting_.begin(); next != waiting_.end() && running_.size() < kMostReaders;) {
    if (is_reading(next->pid)) {
      ++next;
      continue;
    }
    Order order = std::move(*next);
    next = waiting_.erase(next);
    start(std::move(order));
  }
}

/// Time in which the supervisor did not run is not held against a reader.
bool Readers::hear_from(Running& reader) {
  Channel& channel = reader.child->channel();
  const bool is_open = channel.read_available();
  reader.silent_seconds += std::min(seconds_since(std::exchange(reader.last_asked, Clock::now())), 1.0);
  while (const std::optional<std::string> bytes = channel.next()) {
    reader.silent_seconds = 0;
    auto message = from_bytes<ReaderMessage>(*bytes);
    if (const auto* release = std::get_if<LookRelease>(&message))
      std::exchange(reader.order.release, nullptr)(*release);
    if (auto* result = std::get_if<LookResult>(&message)) return end_order(reader.order, std::move(*result)), true;
  }
  if (is_open && reader.silent_seconds < kMostSilentSeconds) return false;
  end_order(reader.order, {.trouble = LookTrouble::failed});
  return true;
}

void Readers::advance() {
  running_.remove_if(hear_from);
  start_those_due();
}

}  // namespace memprobe
