#include "supervisor/process/task.h"

namespace memprobe {
namespace {

WorkerHandle& worker_for(const Attempt& attempt, const WorkerSpec& spec, WorkerPool& pool) {
  if (WorkerHandle& worker = pool.get(spec); attempt.fresh_process && !worker.fresh()) worker.drop_child();
  return pool.get(spec);
}

Request request_for(const Work& work) {
  return std::visit(
      [](const auto& held) -> Request {
        if constexpr (std::is_constructible_v<Request, decltype(held)>) return held;
        throw std::logic_error("this work is not for a worker");
      },
      work);
}

}  // namespace

WorkerTask::WorkerTask(const Attempt& attempt, const WorkerSpec& spec, WorkerPool& pool, Finish finish)
    : worker_(worker_for(attempt, spec, pool)), finish_(std::move(finish)) {
  worker_.start(request_for(attempt.work), attempt.limits);
}

std::optional<std::vector<Observation>> WorkerTask::advance() {
  auto seen = worker_.advance();
  if (!seen) return std::nullopt;
  if (finish_) finish_(worker_, *seen);
  return std::vector{std::move(*seen)};
}

}  // namespace memprobe
