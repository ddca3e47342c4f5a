#include "supervisor/verdict/diagnose.h"

#include <fmt/format.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "common/base/text.h"

namespace memprobe {
namespace {

Buffer buffer_of(const Fault& fault, const BlockNames& names) {
  const BlockRecord& block = fault.record.block;
  const auto offset = static_cast<std::int64_t>(fault.record.address - block.address);
  const std::string argument(block.name.data(), strnlen(block.name.data(), block.name.size()));
  Buffer buffer{block.tensor ? "temporary" : "scratch", block.size_bytes, offset};
  if (const auto named = names.find(block.serial); named != names.end()) {
    buffer = named_buffer(named->second, block.size_bytes, offset);
    if (buffer.step == fault.step) buffer.step = -1;
  }
  if (!argument.empty()) buffer.name = argument;
  return buffer;
}

/// ": element 5, where the last is 4".
std::string element_at(const Buffer& buffer) {
  const auto width = static_cast<std::int64_t>(buffer.element_bytes);
  const auto size = static_cast<std::int64_t>(buffer.size_bytes.value_or(0));
  const std::int64_t offset = buffer.offset_bytes.value_or(0);
  if (width == 0 || size < width) return "";
  if (offset < 0) return fmt::format(": element {}", (offset + 1) / width - 1);
  if (offset < size) return "";
  return fmt::format(": element {}, where the last is {}", offset / width, size / width - 1);
}

std::string describe_signal(const Fault& fault, const std::optional<Buffer>& unmapped) {
  const FaultRecord& record = fault.record;
  std::string text = signal_name(record.signal);
  if (record.signal == SIGFPE) text += " (an integer division by zero, or its overflow)";
  if (record.stack_overflow && !unmapped) return text + ": the stack overflowed";
  if (!record.has_address) return text;
  text += record.access == Access::unknown ? " accessing" : (record.access == Access::write ? " writing" : " reading");
  if (unmapped) return fmt::format("{} {} after it was unmapped", text, position_in(*unmapped));
  if (fault.full_shared_memory_bytes && !fault.cut_to_bytes) {
    return fmt::format("{} shared memory, as the job has used up the {} of /dev/shm", text,
                       roughly_size(*fault.full_shared_memory_bytes));
  }
  if (!fault.mapped_file.empty()) {
    return fmt::format("{} the mapped file {}, which was cut short{}", text, fault.mapped_file,
                       fault.cut_to_bytes ? " to " + counted(*fault.cut_to_bytes, "byte")
                                          : ", or whose file system is full or has failed");
  }
  const char* where = record.address < 4096 ? "through a null pointer" : "which is in no block";
  return fmt::format("{} address {:#x}, {}", text, record.address, where);
}

void explain_invalid_free(const FaultRecord& record, Finding& finding) {
  finding.kind = FindingKind::invalid_free;
  if (!finding.buffer) {
    finding.message = fmt::format("freed {:#x}, which is not a live block of the heap", record.address);
  } else if (record.kind == FaultKind::mismatched_free) {
    finding.message = fmt::format("freed {} the wrong way: malloc goes with free, new with delete, new[] with delete[]",
                                  describe_buffer(*finding.buffer));
  } else if (record.kind == FaultKind::missized_free) {
    finding.message = fmt::format(
        "freed {} as one of another size or alignment, as happens through a base class without a virtual destructor",
        describe_buffer(*finding.buffer));
  } else if (finding.buffer->offset_bytes == 0 && record.block.freed) {
    finding.message = fmt::format("freed {} a second time", describe_buffer(*finding.buffer));
  } else {
    finding.message = fmt::format("freed a pointer to {}", position_in(*finding.buffer));
  }
}

/// A wild index has to land somewhere, and a freed block that it misses has nothing to do with it.
bool is_only_near_freed_block(const FaultRecord& record) {
  const bool is_access = record.kind == FaultKind::guard_page || record.kind == FaultKind::access;
  return is_access && record.block.freed &&
         record.address - record.block.address >= std::max<std::uint64_t>(record.block.size_bytes, 1);
}

/// Whether another record tells the same story better: a guard page gives the instruction where a canary cannot, and
/// the write of a `+=` adds nothing to its read. An access of an unknown kind may prove to be a write.
bool is_redundant(const FaultRecord& record, const std::vector<Fault>& faults) {
  return std::any_of(faults.begin(), faults.end(), [&](const Fault& fault) {
    const FaultRecord& other = fault.record;
    if (other.kind != FaultKind::guard_page) return false;
    if (record.kind == FaultKind::canary) {
      return other.access == Access::write && other.block.size_bytes == record.block.size_bytes &&
             other.block.name == record.block.name;
    }
    const bool told_better = (record.access == Access::write && other.access == Access::read) ||
                             (record.access == Access::unknown && other.access == Access::write);
    return record.kind == FaultKind::guard_page && told_better && other.block.serial == record.block.serial &&
           other.address == record.address;
  });
}

void add_ending(const Observation& seen, std::vector<Finding>& findings) {
  const bool explained = !seen.faults.empty() && seen.faults.back().record.last;
  const FaultKind last_kind = explained ? seen.faults.back().record.kind : FaultKind::signal;
  if (seen.process.ending == Ending::timed_out) {
    if (last_kind != FaultKind::stuck) findings.push_back({.kind = FindingKind::hang});
    findings.back().message = fmt::format("still running after {:.3g} s; if it is only slow, raise --timeout",
                                          seen.process.limits.timeout_seconds);
  }
  if (seen.process.ending != Ending::died) return;
  if (!explained)
    findings.push_back(
        {.kind = FindingKind::crash, .message = "the process " + describe_wait_status(seen.process.wait_status)});
  if (last_kind == FaultKind::exit)
    findings.back().message = "exit() was called: the process " + describe_wait_status(seen.process.wait_status);
  if (findings.back().kind == FindingKind::crash || last_kind == FaultKind::invalid_free)
    findings.back().message += describe_last_output(seen.process.output_tail);
}

}  // namespace

std::string signal_name(int number) {
  static const std::map<int, std::string> names{
      {SIGSEGV, "SIGSEGV"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},   {SIGILL, "SIGILL"},   {SIGABRT, "SIGABRT"},
      {SIGTRAP, "SIGTRAP"}, {SIGKILL, "SIGKILL"}, {SIGTERM, "SIGTERM"}, {SIGPIPE, "SIGPIPE"}, {SIGINT, "SIGINT"},
      {SIGHUP, "SIGHUP"},   {SIGXCPU, "SIGXCPU"}, {SIGXFSZ, "SIGXFSZ"}};
  const auto found = names.find(number);
  return found != names.end() ? found->second : fmt::format("signal {}", number);
}

Buffer named_buffer(const NamedBlock& block, std::uint64_t size_bytes, std::int64_t offset_bytes) {
  return {block.name, size_bytes, offset_bytes, block.role, block.element_bytes, block.step};
}

std::string buffer_name(const Buffer& buffer) {
  const std::string role = buffer.role == BufferRole::input ? "input" : "output";
  std::string name = buffer.name;
  if (buffer.role != BufferRole::other)
    name = name.starts_with(role) ? "the " + name : fmt::format("the {} {}", role, name);
  return buffer.step < 0 ? name : fmt::format("{} of step {}", name, buffer.step);
}

std::string describe_buffer(const Buffer& buffer) {
  std::string name = buffer_name(buffer);
  if (name == "temporary") name = "a temporary tensor";
  if (name == "tensor") name = "a tensor";
  if (name == "mapping") name = "a mapping";
  if (name == "ndarray") name = "a NumPy array";
  if (name == "scratch") name = "a scratch buffer";
  if (const auto colon = name.find(':'); colon != std::string::npos)
    name = fmt::format("the {} variable {}", name.substr(0, colon), name.substr(colon + 1));
  return fmt::format("{} ({})", name, counted(buffer.size_bytes.value_or(0), "byte"));
}

std::string position_in(const Buffer& buffer) {
  const std::int64_t offset = buffer.offset_bytes.value_or(0);
  const auto size = static_cast<std::int64_t>(buffer.size_bytes.value_or(0));
  const auto bytes = [](std::int64_t count) { return counted(static_cast<std::uint64_t>(count), "byte"); };
  const std::string where = describe_buffer(buffer) + element_at(buffer);
  if (offset < 0) return fmt::format("{} before the start of {}", bytes(-offset), where);
  if (offset == size) return "the first byte past the end of " + where;
  if (offset > size) return fmt::format("{} past the end of {}", bytes(offset - size), where);
  if (buffer.element_bytes != 0)
    return fmt::format("element {} of {}", offset / static_cast<std::int64_t>(buffer.element_bytes), where);
  return fmt::format("byte {} of {}", offset, where);
}

Finding diagnose(const Fault& fault, const BlockNames& names) {
  const FaultRecord& record = fault.record;
  if (is_only_near_freed_block(record)) {
    Fault wild{.record = record, .stack = fault.stack, .step = fault.step};
    wild.record.block = {};
    return diagnose(wild, {});
  }
  Finding finding{
      .stack = fault.stack, .allocated_at = fault.allocated_at, .freed_at = fault.freed_at, .step = fault.step};
  if (record.block.serial != 0) finding.buffer = buffer_of(fault, names);
  const bool wrote = record.access == Access::write;
  switch (record.kind) {
    case FaultKind::guard_page:
    case FaultKind::access:
      finding.kind = wrote ? FindingKind::out_of_bounds_write : FindingKind::out_of_bounds_read;
      finding.message =
          fmt::format("{} {}", wrote ? "wrote" : "read",
                      finding.buffer ? position_in(*finding.buffer)
                                     : fmt::format("address {:#x}, which is in no block", record.address));
      if (record.block.freed) {
        finding.kind = FindingKind::use_after_free;
        finding.message += " after it was freed";
      }
      break;
    case FaultKind::canary:
      finding.kind = FindingKind::out_of_bounds_write;
      finding.message =
          fmt::format("wrote {}; a canary showed it afterwards", position_in(finding.buffer.value_or(Buffer{})));
      break;
    case FaultKind::invalid_free:
    case FaultKind::missized_free:
    case FaultKind::mismatched_free: explain_invalid_free(record, finding); break;
    case FaultKind::unset_use:
      finding.kind = FindingKind::uninitialized;
      finding.message = "a branch, an address or a system call depends on memory that was never written";
      break;
    case FaultKind::overlap:
      finding.kind = FindingKind::wrong_result;
      finding.message = "copied between ranges that overlap, which has no defined result";
      break;
    case FaultKind::placement:
      finding.message = "an aligned vector access trapped at " + position_in(finding.buffer.value_or(Buffer{}));
      break;
    case FaultKind::stuck: finding.kind = FindingKind::hang; break;
    case FaultKind::exit: finding.message = "exit() was called"; break;
    case FaultKind::signal:
      finding.message = describe_signal(fault, record.block.unmapped ? finding.buffer : std::nullopt);
      break;
  }
  return finding;
}

std::vector<Finding> diagnose(const Observation& seen) {
  std::vector<Finding> findings;
  for (const Fault& fault : seen.faults) {
    Finding finding = diagnose(fault, seen.block_names);
    const bool repeated = std::any_of(findings.begin(), findings.end(), [&](const Finding& earlier) {
      if (earlier.kind != finding.kind) return false;
      return fault.record.kind == FaultKind::unset_use ||
             (earlier.buffer && finding.buffer && earlier.buffer->name == finding.buffer->name);
    });
    if (!repeated && !is_redundant(fault.record, seen.faults)) findings.push_back(std::move(finding));
  }
  add_ending(seen, findings);
  // After a fault on the GPU, LibTorch aborts at the next tensor that it frees.
  if (seen.process.on_gpu && !findings.empty() && findings.back().kind == FindingKind::crash &&
      seen.process.output_tail.find("CUDA error") != std::string::npos) {
    findings.back().kind = FindingKind::device_error;
  }
  return findings;
}

std::string describe_wait_status(int wait_status) {
  if (WIFSIGNALED(wait_status)) return "was killed by " + signal_name(WTERMSIG(wait_status));
  return fmt::format("exited with status {}", WEXITSTATUS(wait_status));
}

std::string describe_ending(const Observation& seen, std::string_view when) {
  return fmt::format("{} {}{}",
                     seen.process.ending == Ending::died ? describe_wait_status(seen.process.wait_status) : "hung",
                     when, describe_last_output(seen.process.output_tail));
}

std::optional<Trouble> ended_from_outside(int wait_status) {
  static const std::map<int, const char*> causes{
      {SIGKILL, "as happens when the machine or its cgroup runs out of memory"},
      {SIGXCPU, "for passing ulimit -t"},
      {SIGXFSZ, "for passing ulimit -f"},
      {SIGTERM, "from outside"},
      {SIGINT, "from outside"},
      {SIGHUP, "from outside"},
      {SIGQUIT, "from outside"},
      {SIGUSR1, "from outside"},
      {SIGUSR2, "from outside"}};
  const auto cause = WIFSIGNALED(wait_status) ? causes.find(WTERMSIG(wait_status)) : causes.end();
  if (cause == causes.end()) return std::nullopt;
  return Trouble{Obstacle::busy_machine,
                 fmt::format("the worker {}, {}", describe_wait_status(wait_status), cause->second)};
}

std::string describe_last_output(const std::string& output_tail) {
  Words lines = split(trim(output_tail), '\n');
  if (lines.size() > 3) lines.erase(lines.begin(), lines.end() - 3);
  for (std::string& line : lines) line = abbreviate(line, 300);
  return lines.back().empty() ? "" : "; its last output was: " + join(lines, " | ");
}

}  // namespace memprobe
