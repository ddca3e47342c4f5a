#pragma once

#include <deque>
#include <map>
#include <variant>

#include "supervisor/detectors/detector.h"
#include "supervisor/engine/case_runner.h"

namespace memprobe {

/// What the probes of one run share, so that a plan's lines do not each pay for it.
struct SharedWorkers {
  Symbolizer symbolizer;
  LibraryCache libraries;
  Imports imports;
  WorkerPool first_job{symbolizer};
};

/// Runs attempts in real processes, for one LibTorch on one device. It has no threads: one poll loop serves all jobs.
/// Each job has workers of its own, and one task at a time.
class WorkerRunner final : public CaseRunner {
 public:
  WorkerRunner(TorchEnvironment& torch, Detector& detector, SharedWorkers& shared, unsigned jobs, int threads,
               std::optional<int> gpu);

  /// Looks an operator up through a job that has no task, so it must be called while a lane is free. It remembers its
  /// answers, and its failures. Throws CannotCheck.
  Description describe(const std::string& operator_name);
  /// The same for all operators. The list is valid until the next call of either.
  const std::vector<ListedOperator>& list_operators();
  [[nodiscard]] Catalog catalog();
  /// Leaves nothing of the cases that have run, and only the first job's workers.
  void finish();

  /// Hears of a program's findings while it runs.
  std::function<void(const Case&, const Observation&)> on_news = [](const Case&, const Observation&) {};

  [[nodiscard]] std::size_t lanes() const override { return jobs_.size() * detector_.traits().batch_size; }
  void start(std::size_t lane, Attempt attempt) override;
  std::vector<Finished> wait() override;
  void drop_process(std::size_t lane) override;
  [[nodiscard]] std::string torch_version() const override { return torch_.found().version; }

 private:
  struct Job {
    std::unique_ptr<WorkerPool> own_pool;  ///< none for the first job, and until it is needed
    std::deque<Attempt> queue;
    std::deque<std::size_t> lanes;  ///< of the task's attempts, and then of the queue's
    std::unique_ptr<Task> task;
  };

  Job& job_of(std::size_t lane) { return jobs_[lane % jobs_.size()]; }
  WorkerPool& pool_of(Job& job);
  void advance(Job& job, std::vector<Finished>& finished);
  std::unique_ptr<Task> start_task(Job& job);
  WorkerSpec plain_spec();
  WorkerSpec allocator_spec(const Case& planned, WorkerPool& pool);
  Description look_up(const std::string& operator_name);
  Description ask_worker(const std::string& operator_name);

  TorchEnvironment& torch_;
  Detector& detector_;
  SharedWorkers& shared_;
  int threads_;
  std::optional<int> gpu_;
  std::deque<Job> jobs_;
  std::map<std::string, std::variant<Description, Trouble>> descriptions_;
  std::vector<ListedOperator> operators_;
  std::size_t listed_extensions_ = 0;                  ///< how many were loaded for that list
  std::map<std::string, Words> executorch_libraries_;  ///< by `--executorch`
};

}  // namespace memprobe
