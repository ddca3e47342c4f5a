#include "supervisor/cli/record.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/errors.h"
#include "supervisor/cli/command_line.h"
#include "supervisor/engine/session.h"
#include "supervisor/probes/run/recording.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

/// Runs lines of `op` on the program's LibTorch, each once.
class Replays {
 public:
  explicit Replays(std::string python) : python_(std::move(python)) {}

  const Result& result_of(const Words& line) {
    const auto [entry, is_new] = results_.try_emplace(line);
    if (!is_new) return entry->second;
    Words words = line;
    words.insert(words.end(), {"--torch", python_});
    latest_ = &entry->second;
    try {
      const auto invocation = std::get<Invocation>(parse_command_line(words));
      session_.run(session_.plan(*invocation.probe, invocation.planner, invocation.settings));
    } catch (const UsageError& error) {
      latest_->reason = error.what();
    }
    return entry->second;
  }

 private:
  std::string python_;
  std::map<Words, Result> results_;
  Result* latest_ = nullptr;
  Session session_{{.added = [this](const Report& report) { *latest_ = report.results.back(); }}};
};

/// A stack in a program goes on into Python's bindings, so only the innermost frame that is the kernel's own counts.
bool shows_the_same(const Finding& seen, const Finding& again) {
  const Words first = kernel_of(seen.stack);
  const Words second = kernel_of(again.stack);
  return seen.kind == again.kind && (first.empty() || second.empty() || first[0] == second[0]);
}

void find_calls(const Recording& recording, Result& result) {
  Replays replays(recording.python());
  for (Finding& finding : result.findings) {
    if (finding.operator_name.empty()) continue;
    std::string why = "none of its recorded calls shows it alone";
    for (const Words& line : recording.lines_of(finding.operator_name)) {
      const Result& again = replays.result_of(line);
      if (again.status == Status::error) why = again.reason;
      if (again.findings.empty() || !shows_the_same(finding, again.findings[0])) continue;
      finding.reproduce = again.reproduce;
      break;
    }
    if (finding.reproduce.empty())
      append(result.notes,
             {fmt::format("there is no op command for the finding in {}: {}", finding.operator_name, why)});
  }
}

}  // namespace

void save_recording(const OutputFile& plan, Result& result) {
  if (result.recording.empty()) return;  // the judge has said why
  const Recording recording(std::exchange(result.recording, ""));
  const Recording::PlanText written = recording.plan();
  result.metrics["recorded_calls"] = written.calls;
  result.summary = counted(written.calls, "call") + " recorded";
  append(result.notes, written.notes);
  try {
    if (written.calls == 0)
      throw CannotCheck("the program made no call that could be recorded, so no plan was written");
    plan.write(written.text);
  } catch (const CannotCheck& error) {
    result.without_findings = {Status::error, Obstacle::failed, error.what()};
    result.notes.emplace_back(error.what());
    if (result.status == Status::pass)
      std::tie(result.status, result.obstacle, result.reason) =
          std::tuple(Status::error, Obstacle::failed, error.what());
  }
  find_calls(recording, result);
}

}  // namespace memprobe
