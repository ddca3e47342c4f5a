#include "runner/compute_sanitizer.h"

#include <fmt/format.h>

#include "core/errors.h"
#include "core/names.h"
#include "probes/sanitizer_log.h"
#include "runner/library_cache.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxLogBytes = std::size_t{64} << 20U;

std::optional<std::string> find_sanitizer(const TorchInstall& torch) {
  Words places{"compute-sanitizer", environment_variable("CUDA_HOME") + "/bin/compute-sanitizer",
               "/usr/local/cuda/bin/compute-sanitizer"};
  places.push_back(fs::path(torch.python).parent_path() / "compute-sanitizer");
  std::error_code ignored;
  for (const fs::directory_entry& wheel : fs::directory_iterator(torch.root.parent_path() / "nvidia", ignored)) {
    places.push_back(wheel.path() / "compute-sanitizer/compute-sanitizer");
  }
  for (const std::string& place : places) {
    if (auto program = find_program(place)) return program;
  }
  return std::nullopt;
}

/// Only flags that keep their form from CUDA 11 to 13.
Words sanitizer_command(const std::string& program, SanitizerTool tool, const std::string& log_path) {
  Words command{program,
                "--tool",
                name_of(tool),
                "--log-file",
                replaced(log_path, "%", "%%"),
                "--target-processes",
                "application-only",
                "--launch-timeout",
                "300"};
  // LibTorch makes calls that it expects to fail. Without padding, an overrun can land in the next allocation unseen.
  if (tool == SanitizerTool::memcheck)
    command.insert(command.end(), {"--report-api-errors", "no", "--padding", "4096"});
  return command;
}

bool went_well(const Observation& seen) {
  const auto* evidence = std::get_if<OperatorEvidence>(&seen.evidence);
  return seen.ending == Ending::finished && evidence != nullptr && !evidence->device_error;
}

std::string excerpt(const std::string& text) {
  return trim(text).empty() ? "it wrote nothing" : "it wrote:\n" + abbreviate(trim(text), 2000);
}

}  // namespace

std::optional<std::vector<ComputeSanitizer::Sanitized>> ComputeSanitizer::run_together(
    std::span<const Case* const> cases, WorkerSpec spec, const std::string& program) {
  const SanitizerTool tool = cases[0]->tool.value_or(settings_.tool);
  const TemporaryFolder folder(temporary_path() / "memprobe-");
  const std::string log_path = folder.path() / "log";
  const auto read_log = [&] { return read_file(log_path, kMaxLogBytes).value_or(""); };
  const auto all_blocked = [&](const std::string& obstacle) {
    return std::vector<Sanitized>(cases.size(), {std::nullopt, obstacle});
  };
  spec.wrapper = sanitizer_command(program, tool, log_path);
  spec.environment["TMPDIR"] = folder.path();

  std::vector<Sanitized> all;
  bool finished = true;
  try {
    Worker worker(spec, symbolizer_);
    for (std::size_t i = 0; i < cases.size() && finished; ++i) {
      auto request = std::get<OperatorRequest>(cases[i]->work);
      request.trace = cases.size() == 1;
      all.push_back({worker.run(request, limits_for(*cases[i], settings_)), ""});
      all.back().seen->sanitizer = "compute-sanitizer:" + name_of(tool);
      finished = went_well(*all.back().seen);
    }
    const bool proved = !finished || std::holds_alternative<ProofRan>(worker.run(ProofRequest{tool}, {}).evidence);
    worker.close();
    if (!proved) throw CannotCheck("the kernel that proves it could not be run");
  } catch (const CannotCheck& error) {
    return all_blocked(unusable_[tool] = fmt::format("compute-sanitizer could not attach ({}); {}", error.what(),
                                                     excerpt(read_log())));
  }

  const std::string text = read_log();
  const SanitizerLog log = parse_sanitizer_log(text, all[0].seen->output_names);
  if (finished && log.findings.empty() && (!log.saw_proof || log.never_attached)) {
    return all_blocked(unusable_[tool] =
                           "compute-sanitizer did not report the fault that was planted to prove it; " + excerpt(text));
  }
  const bool amiss = !finished || !log.findings.empty() || !log.unexplained.empty();
  if (amiss && cases.size() > 1) return std::nullopt;
  Observation& first = *all[0].seen;
  first.device_findings = log.findings;
  if (log.findings.empty() && finished && !log.unexplained.empty()) {
    first.evidence = Trouble{"compute-sanitizer's output was not understood, or says that a launch went unchecked; " +
                             excerpt(log.unexplained)};
  }
  if (!amiss && !log.has_summary) return all_blocked("compute-sanitizer ended without its summary; " + excerpt(text));
  return all;
}

std::vector<ComputeSanitizer::Sanitized> ComputeSanitizer::run(std::span<const Case* const> cases, WorkerSpec spec,
                                                               const TorchInstall& torch) {
  const SanitizerTool tool = cases[0]->tool.value_or(settings_.tool);
  const auto program = find_sanitizer(torch);
  if (!program)
    unusable_[tool] =
        "compute-sanitizer is not on the PATH, in CUDA_HOME or beside torch; install NVIDIA's "
        "nvidia-cuda-sanitizer-api or the CUDA Toolkit";
  if (const auto known = unusable_.find(tool); known != unusable_.end())
    return {cases.size(), {std::nullopt, known->second}};
  // With caching, tensors share segments and an overrun stays inside one.
  spec.environment = {
      {"PYTORCH_NO_CUDA_MEMORY_CACHING", "1"}, {"PYTORCH_CUDA_ALLOC_CONF", ""}, {"PYTORCH_ALLOC_CONF", ""}};
  spec.setup.forks = false;
  spec.setup.guard_bands = false;
  const bool one_tool =
      std::all_of(cases.begin(), cases.end(), [&](const Case* planned) { return planned->tool == cases[0]->tool; });
  if (auto together = one_tool ? run_together(cases, spec, program.value_or("")) : std::nullopt)
    return std::move(*together);
  std::vector<Sanitized> all = run(cases.first(cases.size() / 2), spec, torch);
  for (Sanitized& later : run(cases.subspan(cases.size() / 2), spec, torch)) all.push_back(std::move(later));
  return all;
}

}  // namespace memprobe
