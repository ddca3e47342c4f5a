#include "supervisor/detectors/compute_sanitizer/compute_sanitizer.h"

// The detectors for a GPU: NVIDIA's compute-sanitizer, and the weaker checks that need no tool.

#include <fmt/format.h>

#include "common/base/names.h"
#include "supervisor/detectors/compute_sanitizer/sanitizer_task.h"

namespace memprobe {
namespace {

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
Words sanitizer_command(const std::string& program, SanitizerTool tool) {
  Words command{program,
                "--tool",
                name_of(tool),
                "--log-file",
                fmt::format("{}/{}", kToolFolder, SanitizerTask::kLogName),
                "--target-processes",
                "application-only",
                "--launch-timeout",
                "300"};
  // LibTorch makes calls that it expects to fail. Without padding, an overrun can land in the next allocation unseen.
  if (tool == SanitizerTool::memcheck)
    command.insert(command.end(), {"--report-api-errors", "no", "--padding", "4096"});
  return command;
}

class GuardBandDetector : public Detector {
 public:
  /// Kernels are loaded on first use. The allowance is for the driver, NVIDIA's libraries and their kernels.
  explicit GuardBandDetector(std::size_t batch_size = 1)
      : Detector({.checks = {"guard-bands", "device-errors", "input-hash"},
                  .summary = "guard bands",
                  .slowdown = 12,
                  .allowance_bytes = 8192 * kMiB,
                  .slow_to_start = true,
                  .batch_size = batch_size}) {}

  void watch_calls(WorkerSpec& spec, TorchEnvironment& /*torch*/) override {
    spec.setup.guard_bands = true;
    spec.environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "";
  }

  /// The allocator keeps no statistics unless it caches.
  void count_bytes(WorkerSpec& spec, TorchEnvironment& /*torch*/) override {
    add_guard_heap(spec);
    spec.environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "";
  }
};

class ComputeSanitizer final : public GuardBandDetector {
 public:
  explicit ComputeSanitizer(SanitizerTool tool) : GuardBandDetector(64), tool_(tool) {}

  std::unique_ptr<Task> start(std::deque<Attempt>& queue, WorkerSpec spec, TorchEnvironment& torch,
                              WorkerPool& pool) override {
    if (queue.front().without_tool) return Detector::start(queue, spec, torch, pool);
    const SanitizerTool tool = tool_of(queue.front());
    const auto program = find_sanitizer(torch.install());
    if (!program) {
      unusable_[tool] =
          "compute-sanitizer is not on the PATH, in CUDA_HOME or beside torch; install NVIDIA's "
          "nvidia-cuda-sanitizer-api or the CUDA Toolkit";
    }
    spec.tool = sanitizer_command(program.value_or(""), tool);
    spec.connects_by_name = true;
    spec.setup.forks = false;
    // With caching, tensors share segments and an overrun stays inside one.
    spec.environment = {
        {"PYTORCH_NO_CUDA_MEMORY_CACHING", "1"}, {"PYTORCH_CUDA_ALLOC_CONF", ""}, {"PYTORCH_ALLOC_CONF", ""}};
    std::vector<Attempt> batch;
    do {
      batch.push_back(std::move(queue.front()));
      queue.pop_front();
    } while (!queue.empty() && can_join(queue.front(), tool));
    return std::make_unique<SanitizerTask>(std::move(batch), std::move(spec), tool, pool.symbolizer(), unusable_[tool]);
  }

  /// Where the sanitizer cannot vouch for a case, the weaker checks may still find a fault, but cannot give a pass.
  [[nodiscard]] std::optional<Attempt> follow_up(const Attempt& first, const Observation& seen,
                                                 int done) const override {
    if (done != 0 || !seen.detector.unproven) return std::nullopt;
    Attempt weaker = first;
    weaker.without_tool = true;
    return weaker;
  }

  void merge(const Attempt& /*follow_up*/, Observation&& more, Observation& seen) const override {
    more.detector.unproven = {
        Obstacle::detector_failed,
        "the weaker checks (guard bands, device errors, the judge) found nothing; give --sanitizer none to accept them "
        "alone. " +
            seen.detector.unproven->reason};
    seen = std::move(more);
  }

 private:
  [[nodiscard]] SanitizerTool tool_of(const Attempt& attempt) const {
    return attempt.planned->launch.tool.value_or(tool_);
  }

  [[nodiscard]] bool can_join(const Attempt& attempt, SanitizerTool tool) const {
    return std::holds_alternative<OperatorRequest>(attempt.work) && !attempt.fresh_process && !attempt.without_tool &&
           tool_of(attempt) == tool;
  }

  SanitizerTool tool_;
  std::map<SanitizerTool, std::string> unusable_;
};

}  // namespace

std::unique_ptr<Detector> make_guard_band_detector(const Settings& /*settings*/) {
  return std::make_unique<GuardBandDetector>();
}
std::unique_ptr<Detector> make_compute_sanitizer(const Settings& settings) {
  return std::make_unique<ComputeSanitizer>(settings.tool);
}

}  // namespace memprobe
