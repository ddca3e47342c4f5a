#include "supervisor/verdict/program_findings.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "common/base/text.h"
#include "supervisor/verdict/diagnose.h"
#include "supervisor/verdict/fingerprint.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

/// Whether one call made both faults on one block, as the many instructions of a kernel do that runs over its end.
bool is_same_call(const ProgramFault& a, const ProgramFault& b) {
  const auto own_function = [](const ProgramFault& one) {
    const auto own = std::ranges::find_if(one.fault.stack, is_users_native_frame);
    Frame frame = own != one.fault.stack.end() ? *own : one.place.caller.value_or(Frame{});
    if (frame.function.starts_with("0x")) frame.function.clear();
    // Without Python, only the line of the user's frame tells two calls into a library apart.
    const bool line_is_call = one.place.python_stack.empty() && own != one.fault.stack.begin();
    return std::tuple(frame.module, frame.function, line_is_call ? frame.line : 0);
  };
  return a.place.python_stack == b.place.python_stack && a.place.tests == b.place.tests &&
         own_function(a) == own_function(b) && (a.fault.record.block.freed || a.operator_name == b.operator_name);
}

/// Whether another fault on the same block tells all that this one does.
bool is_told_by(const ProgramFault& one, const ProgramFault& other) {
  const FaultRecord& record = one.fault.record;
  const FaultRecord& told = other.fault.record;
  if (record.access == Access::unknown && told.access == Access::write) return one.fault.stack == other.fault.stack;
  if (&other >= &one || told.block.freed != record.block.freed) return false;
  // The write of a `+=` adds nothing to its read.
  if (record.access == Access::write && told.access == Access::read && record.address == told.address)
    return one.place.python_stack == other.place.python_stack;
  // A kernel that has written past a block reads that back, but a write after a read is news.
  const bool is_worse = record.access == Access::write && told.access != Access::write &&
                        (!record.block.freed || told.access == Access::unknown);
  return !is_worse && is_same_call(one, other);
}

/// With the other side of the block against a page, the write that a canary showed is caught where it happens.
bool is_caught_in(const std::vector<ProgramFault>& other_run, const ProgramFault& canary) {
  const FaultRecord& record = canary.fault.record;
  return std::ranges::any_of(other_run, [&](const ProgramFault& other) {
    const FaultRecord& caught = other.fault.record;
    return caught.kind == FaultKind::guard_page && !caught.block.freed && caught.access == Access::write &&
           caught.block.size_bytes == record.block.size_bytes &&
           (caught.address < caught.block.address) == (record.address < record.block.address) &&
           other.fault.allocated_at == canary.fault.allocated_at;
  });
}

void add_tests(Finding& first, const Finding& repeat) {
  Words& tests = first.program->tests;
  for (const std::string& test : repeat.program->tests) {
    if (std::find(tests.begin(), tests.end(), test) == tests.end()) tests.push_back(test);
  }
}

std::vector<const ProgramFault*> worth_telling(const std::vector<ProgramFault>& faults,
                                               const std::vector<ProgramFault>& other_run) {
  const auto block_of = [](const ProgramFault& one) { return std::pair(one.place.pid, one.fault.record.block.serial); };
  std::map<std::pair<int, std::uint64_t>, std::vector<const ProgramFault*>> accesses;
  for (const ProgramFault& one : faults) {
    if (one.fault.record.kind == FaultKind::guard_page) accesses[block_of(one)].push_back(&one);
  }
  std::vector<const ProgramFault*> kept;
  for (const ProgramFault& one : faults) {
    const FaultKind kind = one.fault.record.kind;
    const auto tells_it = [&](const ProgramFault* other) { return is_told_by(one, *other); };
    if (kind == FaultKind::placement || one.fault.record.from_outside) continue;
    if (kind == FaultKind::canary && is_caught_in(other_run, one)) continue;
    if (kind != FaultKind::guard_page || std::ranges::none_of(accesses[block_of(one)], tells_it)) kept.push_back(&one);
  }
  return kept;
}

}  // namespace

Finding finding_for(const ProgramFault& seen) {
  const BlockRecord& block = seen.fault.record.block;
  const Stack& allocated_at = seen.fault.allocated_at;
  const char* name =
      block.tensor ? "tensor" : (!allocated_at.empty() && is_numpy_frame(allocated_at[0]) ? "ndarray" : "scratch");
  if (block.unmapped) name = "mapping";
  Finding finding = diagnose(seen.fault, {{block.serial, {block.serial, name}}});
  finding.operator_name = seen.operator_name;
  finding.count = seen.count;
  finding.program = seen.place;
  if (!finding.buffer) finding.program->python_allocated_at = finding.program->python_freed_at = {};
  if (finding.kind == FindingKind::uninitialized) {
    finding.message = fmt::format("the result depends on {}, which was never written",
                                  finding.buffer ? position_in(*finding.buffer) : "an element");
  }
  return finding;
}

std::vector<Finding> program_findings(const std::vector<ProgramFault>& faults,
                                      const std::vector<ProgramFault>& second_run) {
  std::vector<Finding> findings;
  std::map<std::string, std::size_t> position_of;
  for (const auto& run : {worth_telling(faults, second_run), worth_telling(second_run, faults)}) {
    std::map<std::size_t, std::uint64_t> counts;  // a fault that both runs show has not happened twice
    for (const ProgramFault* seen : run) {
      const Finding finding = finding_for(*seen);
      const auto [entry, is_new] = position_of.try_emplace(fingerprint(finding), findings.size());
      Finding& first = is_new ? findings.emplace_back(finding) : findings[entry->second];
      first.count = std::max(first.count, counts[entry->second] += finding.count);
      add_tests(first, finding);
    }
  }
  return findings;
}

}  // namespace memprobe
