#include "supervisor/detectors/compute_sanitizer/compute_sanitizer.h"

// The detectors for a GPU: NVIDIA's compute-sanitizer, and the weaker checks that need no tool.

#include <fmt/format.h>

#include "common/base/errors.h"
#include "supervisor/detectors/compute_sanitizer/sanitizer_task.h"

namespace memprobe {
namespace {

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
    spec.environment[kNoCachingVariable] = "";
  }

  /// The allocator keeps no statistics unless it caches.
  void count_bytes(WorkerSpec& spec, TorchEnvironment& /*torch*/) override {
    add_guard_heap(spec);
    spec.environment[kNoCachingVariable] = "";
  }
};

class ComputeSanitizer final : public GuardBandDetector {
 public:
  explicit ComputeSanitizer(const Settings& settings)
      : GuardBandDetector(settings.searches ? 1 : 64), tool_(settings.tool), searches_(settings.searches) {}

  std::unique_ptr<Task> start(std::deque<Attempt>& queue, WorkerSpec spec, TorchEnvironment& torch,
                              WorkerPool& pool) override {
    if (queue.front().without_tool) return Detector::start(queue, spec, torch, pool);
    const SanitizerTool tool = tool_of(queue.front());
    try {
      spec.tool = sanitizer_command(find_sanitizer({torch.install().root.parent_path()}), tool,
                                    searches_ ? SanitizerUse::search : SanitizerUse::batch,
                                    fmt::format("{}/{}", kToolFolder, SanitizedWorker::kLogName));
    } catch (const CannotCheck& error) {
      standings_[tool].give_up(error.what());
    }
    spec.connects_by_name = true;
    spec.setup.forks = false;
    spec.setup.copies_are_watched = tool == SanitizerTool::initcheck;
    spec.environment = environment_without_caching();
    std::vector<Attempt> batch;
    do {
      batch.push_back(std::move(queue.front()));
      queue.pop_front();
    } while (!queue.empty() && can_join(queue.front(), tool));
    return std::make_unique<SanitizerTask>(std::move(batch), std::move(spec), tool, pool.symbolizer(), standings_[tool],
                                           searches_ ? &kept_[&pool] : nullptr);
  }

  void finish() override { kept_.clear(); }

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
  bool searches_;
  std::map<const WorkerPool*, std::optional<SanitizedWorker>> kept_;  ///< one for each job
  std::map<SanitizerTool, ToolStanding> standings_;
};

}  // namespace

std::unique_ptr<Detector> make_guard_band_detector(const Settings& /*settings*/) {
  return std::make_unique<GuardBandDetector>();
}
std::unique_ptr<Detector> make_compute_sanitizer(const Settings& settings) {
  return std::make_unique<ComputeSanitizer>(settings);
}

}  // namespace memprobe
