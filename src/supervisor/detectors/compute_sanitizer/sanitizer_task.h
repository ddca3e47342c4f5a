#pragma once

#include <deque>

#include "supervisor/detectors/compute_sanitizer/sanitized_worker.h"
#include "supervisor/detectors/compute_sanitizer/sanitizer_log.h"
#include "supervisor/process/task.h"

namespace memprobe {

/// What is known of a tool on this machine. Once it has been proven, a failure is put down to the attempts before it,
/// which may have harmed their process, unless several follow each other.
class ToolStanding {
 public:
  /// Why the tool cannot be used, once that is known.
  [[nodiscard]] const std::string& unusable() const { return unusable_; }
  void note_proof() { chances_ = kChances; }
  void note_failure(const std::string& reason) {
    if (chances_-- <= 0) give_up(reason);
  }
  void give_up(const std::string& reason) { unusable_ = reason; }

 private:
  /// Enough to halve the largest batch down to one attempt.
  static constexpr int kChances = 8;

  std::string unusable_;
  int chances_ = 0;
};

/// Runs attempts in a worker under compute-sanitizer. Its silence counts only when the same process then shows it a
/// planted fault and it reports that, the worker says that it finished, and the log has its summary.
///
/// Starting takes seconds, so the attempts share a process. If the log shows a fault, the task splits the batch to
/// find the attempt that caused it.
///
/// A search has only one attempt at a time, and so keeps its worker from task to task. The tool writes in order, so
/// the report of the planted fault then ends the attempt's part of the log, as a summary would.
class SanitizerTask final : public Task {
 public:
  /// The task honours `standing`, and adds to it. `kept` is the place for a search's worker, or null.
  SanitizerTask(std::vector<Attempt> attempts, WorkerSpec spec, SanitizerTool tool, Symbolizer& symbolizer,
                ToolStanding& standing, std::optional<SanitizedWorker>* kept);

  [[nodiscard]] Wakeup wakeup() const override;
  std::optional<std::vector<Observation>> advance() override;

 private:
  enum class Stage { starting, cases, proof, reading, closing };
  struct Batch {
    std::size_t begin = 0;
    std::size_t end = 0;
  };

  /// These two say whether the first batch is over.
  bool advance_batch();
  bool read_up_to_proof();
  void start_batch();
  void start_next_attempt();
  void take(Observation seen);
  void close();
  void judge_whole_log();
  void judge(const SanitizerLog& log);
  void split_batch(const SanitizerLog& log);
  void note_failure(const std::string& reason);
  void refuse_batch(const std::string& reason);

  std::vector<Attempt> attempts_;
  WorkerSpec spec_;
  SanitizerTool tool_;
  Symbolizer& symbolizer_;
  ToolStanding& standing_;
  std::vector<Observation> seen_;  ///< by attempt
  std::deque<Batch> batches_;      ///< those that are left; the first is under way

  std::optional<SanitizedWorker> own_worker_;
  std::optional<SanitizedWorker>& worker_;
  bool keeps_worker_;
  Stage stage_ = Stage::starting;
  std::size_t current_ = 0;
  bool all_went_well_ = true;
  std::string proof_name_;
  Clock::time_point reading_ends_;
};

}  // namespace memprobe
