#include "supervisor/program/looks/readers.h"

#include <unistd.h>

#include "common/protocol/packing.h"
#include "supervisor/heap/image/process_image.h"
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
MEMPROBE_MEMBERS(Elements, dtype, shape)
MEMPROBE_MEMBERS(SiteHoldings, bytes, is_settled, holdings, largest_array)
MEMPROBE_MEMBERS(KnownModule, name, pattern, class_name, layer, is_whole_model, has_checkpoint_switch, has_trained)
MEMPROBE_MEMBERS(ModuleShare, role, module, bytes)
MEMPROBE_MEMBERS(KnownModels, modules, shares, prefetch_factor)
MEMPROBE_MEMBERS(RoleRecord, block, bytes, role)
MEMPROBE_MEMBERS(LookRelease, objects, roles)
MEMPROBE_MEMBERS(MappedFile, file, role, bytes, resident_bytes)
MEMPROBE_MEMBERS(ResidentAccount, resident_bytes, file_bytes, static_bytes, allocator_bytes, untouched_bytes,
                 unexplained_bytes, mapped_files)
MEMPROBE_MEMBERS(Holder, kind, path, container, entries, used_share, other_path, is_of_library_call, is_by_pack_hook)
MEMPROBE_MEMBERS(HeldAmount, bytes, count, used_bytes, mapped_bytes, absent_bytes, shared_bytes)
MEMPROBE_MEMBERS(HeapHolder, holder, sort, content, role, device, amount, most_entries, address, change_bytes)
MEMPROBE_MEMBERS(Heap, account, holders, torch, objects)
MEMPROBE_MEMBERS(LookResult, sites, variables, unexplained, trouble, detail, heap, models)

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

void read_in_child(const heap::MemoryImage& image, const LookRequest& request, bool is_held, const Channel& to_parent) {
  constexpr std::size_t kPacesBetweenChecks = 4;
  const auto tell = [&](const ReaderMessage& message) { return to_parent.send(to_bytes(message)); };
  LookControl control{.keep_going = [&, paces = std::size_t{0}](std::size_t objects) mutable {
    return ++paces % kPacesBetweenChecks != 0 || (tell(std::monostate()) && has_memory_for(objects));
  }};
  if (is_held) control.release = tell;
  tell(has_memory_for(0) ? look_at(image, request, control) : LookResult{.trouble = LookTrouble::no_memory});
}

/// What would allow it.
std::string remedy_for(pid_t pid) {
  const std::string scope(trim(read_file("/proc/sys/kernel/yama/ptrace_scope").value_or("")));
  const Words users = split(keyed_text(process_file(pid, "status"), "Uid").value_or(""), '\t');
  const std::string capability = "give memprobe CAP_SYS_PTRACE, as docker run --cap-add SYS_PTRACE does";
  const bool is_ours = kinship_of(pid) == Kinship::descendant;
  const std::string as_root = geteuid() == 0 ? capability : "run memprobe as root, as with sudo";
  if (users[0] != std::to_string(getuid()))
    return is_ours ? "It has changed its user; " + capability
                   : fmt::format("It belongs to user {}, so inspect it as that user, or {}", users[0], as_root);
  if (scope == "1" && !is_ours)
    return "Yama's scope 1 lets only its ancestors read it. Call torch_memprobe.inspect() inside it, set the sysctl "
           "kernel.yama.ptrace_scope to 0, or " +
           as_root;
  if (scope == "2")
    return "Set the sysctl kernel.yama.ptrace_scope to " + std::string(is_ours ? "1, or " : "0, or ") +
           (is_ours ? capability : as_root);
  if (scope == "3") return "The sysctl kernel.yama.ptrace_scope is 3, and must be 1 or lower after the next boot";
  return "To allow it, " + (is_ours ? capability : as_root);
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
  const UniqueFd memory = order.image == nullptr ? open_memory_of(order.pid) : UniqueFd();
  const bool is_open = memory || order.image != nullptr;
  if (!is_open && (errno == EACCES || errno == EPERM))
    return end_order(order, {.trouble = LookTrouble::not_permitted, .detail = remedy_for(order.pid)});
  if (!is_open) return end_order(order, {.trouble = LookTrouble::failed});
  auto child = std::make_unique<ForkedChild>([&](const Channel& to_parent) {
    if (order.image != nullptr) return read_in_child(*order.image, *request, false, to_parent);
    read_in_child(heap::ProcessImage(order.pid, memory), *request, order.release != nullptr, to_parent);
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
