#include "supervisor/program/fault_log.h"

#include <algorithm>
#include "supervisor/program/looks/block_names.h"

#include "supervisor/process/process_watch.h"
#include "supervisor/program/program_stacks.h"
#include "supervisor/verdict/fingerprint.h"
#include "supervisor/verdict/frames.h"
#include "supervisor/verdict/program_findings.h"

namespace memprobe {
namespace {

std::string path_of_torch_cpu(const DeepStack& stack, const MemoryMap& map) {
  for (const std::uint64_t address : stack.frames) {
    std::string path = map.place_of(address).path;
    if (path.find("/libtorch_cpu") != std::string::npos) return path;
  }
  return "";
}

}  // namespace

bool FaultLog::settle(const ProgramFaultRecord& sent, pid_t pid) {
  const auto crash = std::find_if(faults_.rbegin(), faults_.rend(), [&](const ProgramFault& one) {
    return one.place.pid == pid && one.provisional_in == sent.thread;
  });
  if (crash == faults_.rend()) return false;
  crash->provisional_in.reset();
  if (sent.standing == Standing::upheld) return causes_.insert(fingerprint(finding_for(*crash))).second;
  faults_.erase(std::prev(crash.base()));
  return false;
}

std::optional<Frame> FaultLog::find_caller(const ProgramFaultRecord& sent, const Stack& known, const MemoryMap& map) {
  if (std::ranges::any_of(known, is_users_native_frame)) return std::nullopt;
  for (const DeepStack* raw : {&sent.deep_stack, &sent.creator_stack}) {
    for (const std::uint64_t& address : raw->taken()) {
      for (const Frame& frame : symbolizer_.name({&address, 1}, map)) {
        if (is_interpreter_frame(frame)) return std::nullopt;
        if (is_users_native_frame(frame)) return frame;
      }
    }
  }
  return std::nullopt;
}

bool FaultLog::take(const ProgramFaultRecord& sent, std::string_view python_stacks, pid_t pid) {
  if (sent.standing == Standing::upheld || sent.standing == Standing::withdrawn) return settle(sent, pid);
  const MemoryMap map(pid);
  const fs::path folder = working_folder_of(pid);
  const auto next_stack = [&] {
    Stack stack = read_python_stack(python_stacks).value_or(Stack());
    sources_.learn_from(stack, pid, sent.python, folder);
    return sources_.with_source(std::move(stack), folder);
  };
  ProgramFault taken{.fault = named_fault(sent.record, map, symbolizer_),
                     .place = {.python_stack = next_stack(),
                               .python_allocated_at = next_stack(),
                               .python_freed_at = next_stack(),
                               .pid = pid,
                               .rank = text_in(sent.rank),
                               .tests = sent.test[0] == 0 ? Words() : Words{text_in(sent.test)}},
                     .count = sent.count,
                     .last_block = {pid, sent.record.block.serial}};
  Fault& fault = taken.fault;
  Stack of_creator = symbolizer_.name(sent.creator_stack.taken(), map);
  if (sent.standing == Standing::provisional) taken.provisional_in = sent.thread;
  for (Stack* stack : {&fault.stack, &fault.allocated_at, &fault.freed_at, &of_creator}) cut_at_interpreter(*stack);
  if (fault.record.kind == FaultKind::unset_use) fault.stack.clear();  // it is that of unset.py
  taken.place.caller = find_caller(sent, fault.stack, map);
  taken.operator_name = operator_names_.running_in(fault.stack, path_of_torch_cpu(sent.deep_stack, map));
  if (taken.operator_name.empty())
    taken.operator_name = operator_names_.running_in(of_creator, path_of_torch_cpu(sent.creator_stack, map));
  if (taken.operator_name.empty()) taken.operator_name = text_in(sent.operator_name);
  // A loop can fault without end, so a repeat only adds to a count.
  if (!fault.record.last) taken.call = fingerprint(finding_for(taken), Across::repeats);
  const auto same = std::ranges::find(faults_, taken.call, &ProgramFault::call);
  if (same != faults_.end() && !taken.call.empty()) {
    // The many instructions of one loop over one block are one fault.
    const bool same_block = std::exchange(same->last_block, taken.last_block) == taken.last_block;
    if (!same_block || fault.record.kind != FaultKind::guard_page) same->count += taken.count;
    return false;
  }
  const Finding finding = finding_for(taken);
  const bool has_python_object =
      finding.buffer && (finding.buffer->name == "tensor" || finding.buffer->name == "ndarray");
  if (const BlockRecord& block = fault.record.block;
      has_python_object && !block.freed && sent.python.modules != 0 && !causes_.contains(fingerprint(finding)))
    name_block({block.address, block.size_bytes}, sent.python, sources_.own_packages(), taken.place);
  faults_.push_back(std::move(taken));
  return sent.standing == Standing::certain && causes_.insert(fingerprint(finding)).second;
}

}  // namespace memprobe
