#include "supervisor/process/worker_pool.h"

#include <algorithm>

#include "common/base/errors.h"

namespace memprobe {

WorkerHandle& WorkerPool::get(const WorkerSpec& spec) {
  constexpr std::size_t kMaxWorkers = 8;
  auto slot = std::find_if(slots_.begin(), slots_.end(), [&](const Slot& other) { return other.spec == spec; });
  if (slot == slots_.end()) {
    slot = slots_.emplace(slots_.end());
    slot->spec = spec;
  }
  slots_.splice(slots_.begin(), slots_, slot);
  if (slots_.size() > kMaxWorkers) slots_.pop_back();
  std::optional<WorkerHandle>& worker = slot->worker;
  if (const auto failure = worker ? worker->start_failure() : std::nullopt;
      failure && failure->obstacle != Obstacle::busy_machine)
    throw CannotCheck(*failure);
  if (!worker || !worker->alive()) worker.emplace(spec, symbolizer_);
  return *worker;
}

void WorkerPool::drop_latest_child() {
  if (!slots_.empty() && slots_.front().worker) slots_.front().worker->drop_child();
}

void WorkerPool::drop_children() {
  for (Slot& slot : slots_) {
    if (slot.worker) slot.worker->drop_child();
  }
}

}  // namespace memprobe
