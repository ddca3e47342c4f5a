#include "supervisor/engine/reproduce.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/names.h"
#include "common/base/numbers.h"

namespace memprobe {

std::string reproduce_command(const Outcome& outcome, const RunOptions& options, const std::string& torch,
                              const std::string& malloc) {
  const auto& [planned, result] = outcome;
  Words words{"memprobe", planned.probe};
  words.insert(words.end(), planned.words.begin(), planned.words.end());
  const auto add = [&](const char* option, const std::string& value) { words.insert(words.end(), {option, value}); };
  if (result.device != "cpu") add("--device", result.device);
  if (planned.probe == "align" && !(planned.malloc + malloc).empty())
    add("--malloc", planned.malloc.empty() ? malloc : planned.malloc);
  if (!torch.empty() && (!result.torch.empty() || result.status == Status::error)) add("--torch", torch);
  if (planned.probe != "align" && planned.probe != "pin") {
    for (const std::string& library : options.libraries) add("--load", library);
    if (options.sanitizer == Sanitizer::none || options.sanitizer == Sanitizer::valgrind ||
        options.sanitizer == Sanitizer::asan)
      add("--sanitizer", name_of(options.sanitizer));
    if (options.tool != SanitizerTool::memcheck && result.device != "cpu")
      add("--sanitizer", "compute-sanitizer:" + name_of(options.tool));
    if (options.threads != 1) add("--threads", std::to_string(options.threads));
    add("--seed", std::to_string(options.seed));
  }
  if (options.timeout_seconds) add("--timeout", fmt::format("{}", *options.timeout_seconds));
  if (options.max_memory_bytes) add("--max-memory", format_size(*options.max_memory_bytes));
  // A finding that lies behind an ignored one shows only while that is ignored, and `unexpected` needs its expectation.
  for (const IgnoreRule& rule : result.findings.empty() ? std::vector<IgnoreRule>() : options.ignore) {
    add("--ignore", name_of(rule.kind) + (rule.buffer.empty() ? "" : ":" + rule.buffer));
  }
  const bool unexpected = std::any_of(result.findings.begin(), result.findings.end(),
                                      [](const Finding& finding) { return finding.kind == FindingKind::unexpected; });
  if (unexpected && options.expect) add("--expect", options.expect->kind ? name_of(*options.expect->kind) : "rejected");
  return shell_command(words);
}

}  // namespace memprobe
