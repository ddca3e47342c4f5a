#include "supervisor/fleet/old_releases.h"

#include <algorithm>

#include "supervisor/probes/run/run.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

Finding as_named_by_0_2_0(Finding finding) {
  for (Frame& frame : finding.stack) {
    if (!frame.cxx_name.empty()) frame.function = frame.cxx_name;
  }
  return finding;
}

/// That version kept 4 KiB of a Python stack, so it may not have seen a line of the user's that lies deep.
Finding as_cut_by_0_2_0(Finding finding) {
  constexpr std::ptrdiff_t kFramesThatFitted = 16;
  if (!finding.program) return finding;
  Stack& stack = finding.program->python_stack;
  if (std::ranges::find_if(stack, is_users_python_frame) - stack.begin() >= kFramesThatFitted) stack.clear();
  return finding;
}

/// That version took no installed package for the user's, and did not lead back from compiled code.
Finding as_owned_by_0_3_0(Finding finding) {
  if (!finding.program) return finding;
  std::erase_if(finding.program->python_stack, [](const Frame& one) { return one.is_compiled; });
  for (Frame& frame : finding.program->python_stack) frame.is_own = false;
  return finding;
}

}  // namespace

std::vector<Finding> as_earlier_releases_saw(const Finding& finding) {
  const Finding earlier = as_owned_by_0_3_0(finding);
  return {earlier, as_named_by_0_2_0(earlier), as_cut_by_0_2_0(earlier)};
}

std::string id_without_secrets(const std::string& id, const Words& command) {
  const CaseLabel label = label_of_command(command);
  const Words parts = split(id, '/');
  if (label.command == command || parts.size() < 3) return id;
  const std::string mode = parts[2].substr(0, parts[2].find(',') + 1);
  return case_id(parts[0], {.name = (matches_any("peak, leaks, tests,", mode) ? mode : "") + label.name}, parts[1]);
}

std::string title_before_0_4_0(const Json& result) {
  const Words command = result.value("/params/command"_json_pointer, Words());
  const std::string id = result.at("id");
  return command.empty() ? id.substr(id.find('/', id.find('/') + 1) + 1) : shell_command(command);
}

void mark_strict_before_0_4_0(const Json& saved, Report& report) {
  const auto any_result = [&](auto has) { return std::ranges::any_of(report.results, has); };
  if (!saved.contains("results") || !saved.contains("status") || saved.at("status") != "error" ||
      !any_result([](const Result& one) { return one.status == Status::pass; }) ||
      any_result([](const Result& one) { return one.status == Status::error || one.strict || one.simulated; }))
    return;
  for (Result& result : report.results) result.strict = true;
}

}  // namespace memprobe
