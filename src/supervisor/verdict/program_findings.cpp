#include "supervisor/verdict/program_findings.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "common/base/text.h"
#include "supervisor/verdict/cause.h"
#include "supervisor/verdict/diagnose.h"

namespace memprobe {
namespace {

/// A fault in an extension is one bug, whichever lines call it. Any other is a bug of the line.
std::string cause_in_program(const Finding& finding) {
  const auto own = std::ranges::find_if(finding.stack, is_extension_frame);
  if (own == finding.stack.end()) return cause_of(finding) + " " + users_line(finding.program->python_stack);
  return fmt::format("{} {} {} {}", cause_of(finding), own->module, own->function, own->line);
}

/// The write of a `+=` adds nothing to its read.
bool completes(const ProgramFault& write, const ProgramFault& read) {
  const FaultRecord& later = write.fault.record;
  const FaultRecord& earlier = read.fault.record;
  return later.access == Access::write && earlier.access == Access::read && write.place.pid == read.place.pid &&
         later.block.serial == earlier.block.serial && later.address == earlier.address &&
         write.place.python_stack == read.place.python_stack;
}

Finding finding_for(const ProgramFault& seen) {
  const BlockRecord& block = seen.fault.record.block;
  const Stack& allocated_at = seen.fault.allocated_at;
  const char* name =
      block.tensor ? "tensor" : (!allocated_at.empty() && is_numpy_frame(allocated_at[0]) ? "ndarray" : "scratch");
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

void fold_into(Finding& first, const Finding& repeat) {
  first.count += repeat.count;
  Words& tests = first.program->tests;
  for (const std::string& test : repeat.program->tests) {
    if (std::find(tests.begin(), tests.end(), test) == tests.end()) tests.push_back(test);
  }
}

}  // namespace

std::vector<Finding> program_findings(const std::vector<ProgramFault>& faults) {
  std::vector<Finding> findings;
  std::map<std::string, std::size_t> position_of;
  for (auto seen = faults.begin(); seen != faults.end(); ++seen) {
    const FaultRecord& record = seen->fault.record;
    if (record.kind == FaultKind::placement || record.from_outside) continue;
    if (std::any_of(faults.begin(), seen, [&](const ProgramFault& earlier) { return completes(*seen, earlier); }))
      continue;
    Finding finding = finding_for(*seen);
    const auto [entry, is_new] = position_of.try_emplace(cause_in_program(finding), findings.size());
    is_new ? findings.push_back(std::move(finding)) : fold_into(findings[entry->second], finding);
  }
  return findings;
}

}  // namespace memprobe
