#pragma once

#include <deque>

#include "supervisor/process/task.h"

namespace memprobe {

/// Runs attempts in a worker under compute-sanitizer. Its silence counts only when the same process then shows it a
/// planted fault and it reports that, the worker says that it finished, and the log has its summary.
///
/// Starting takes seconds, so the attempts share a process. If the log shows a fault, the task bisects the batch to
/// find the attempt that caused it.
class SanitizerTask final : public Task {
 public:
  /// `unusable` says why the tool cannot be used, once that is known. The task honours it, and sets it.
  SanitizerTask(std::vector<Attempt> attempts, WorkerSpec spec, SanitizerTool tool, Symbolizer& symbolizer,
                std::string& unusable);

  [[nodiscard]] Wakeup wakeup() const override { return worker_->wakeup(); }
  std::optional<std::vector<Observation>> advance() override;

  /// The file in the worker's tool folder that the tool must log to.
  static constexpr const char* kLogName = "log";

 private:
  enum class Stage { cases, proof, closing };
  struct Batch {
    std::size_t begin = 0;
    std::size_t end = 0;
  };

  /// Says whether the first batch is over.
  bool advance_batch();
  void start_next_attempt();
  void take(Observation seen);
  void judge_log();
  void refuse_batch(const std::string& reason);
  [[nodiscard]] std::string read_log() const;

  std::vector<Attempt> attempts_;
  WorkerSpec spec_;
  SanitizerTool tool_;
  Symbolizer& symbolizer_;
  std::string& unusable_;
  std::vector<Observation> seen_;  ///< by attempt
  std::deque<Batch> batches_;      ///< those that are left; the first is under way

  std::optional<WorkerHandle> worker_;
  Stage stage_ = Stage::cases;
  std::size_t current_ = 0;
  bool all_went_well_ = true;
};

}  // namespace memprobe
