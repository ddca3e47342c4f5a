#include "supervisor/engine/reproduce.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/names.h"
#include "common/base/numbers.h"
#include "supervisor/detectors/table.h"

namespace memprobe {
namespace {

void add_call_options(const Probe& probe, const Settings& settings, Words& words) {
  const auto add = [&](const char* option, const std::string& value) { words.insert(words.end(), {option, value}); };
  const std::string sanitizer = sanitizer_option(settings);
  if (probe.traits.runs_program && !sanitizer.empty()) add("--sanitizer", sanitizer);
  if (!probe.traits.calls_operators && !settings.on_back_end()) return;
  for (const std::string& module : settings.imports) add("--import", module);
  if (!probe.traits.calls_operators) return;
  for (const std::string& library : settings.libraries) add("--load", library);
  if (!sanitizer.empty()) add("--sanitizer", sanitizer);
  if (settings.threads != 1) add("--threads", std::to_string(settings.threads));
  add("--seed", std::to_string(settings.seed));
}

}  // namespace

std::string reproduce_command(const Probe& probe, const Outcome& outcome, const Settings& settings,
                              const std::string& torch, const std::string& malloc) {
  const auto& [planned, result] = outcome;
  Words words{"memprobe", planned.label.subcommand.empty() ? probe.name : planned.label.subcommand};
  words.insert(words.end(), planned.label.words.begin(), planned.label.words.end());
  const auto add = [&](const char* option, const std::string& value) { words.insert(words.end(), {option, value}); };
  if (result.device != "cpu" && !result.simulated) add("--device", result.device);
  if (probe.traits.checks_malloc && !(planned.launch.malloc + malloc).empty())
    add("--malloc", planned.launch.malloc.empty() ? malloc : planned.launch.malloc);
  if (!torch.empty() && (!result.torch.empty() || result.status == Status::error)) add("--torch", torch);
  add_call_options(probe, settings, words);
  if (settings.timeout_seconds) add("--timeout", fmt::format("{}", *settings.timeout_seconds));
  if (settings.given_max_memory_bytes) add("--max-memory", format_size(*settings.given_max_memory_bytes));
  // A finding that lies behind an ignored one shows only while that is ignored, and `unexpected` needs its expectation.
  for (const IgnoreRule& rule : result.findings.empty() ? std::vector<IgnoreRule>() : settings.ignore) {
    add("--ignore", name_of(rule.kind) + (rule.buffer.empty() ? "" : ":" + rule.buffer));
  }
  const bool unexpected = std::any_of(result.findings.begin(), result.findings.end(),
                                      [](const Finding& finding) { return finding.kind == FindingKind::unexpected; });
  if (unexpected && settings.expect)
    add("--expect", settings.expect->kind ? name_of(*settings.expect->kind) : "rejected");
  if (!planned.label.command.empty()) words.emplace_back("--");
  words.insert(words.end(), planned.label.command.begin(), planned.label.command.end());
  return shell_command(words);
}

}  // namespace memprobe
