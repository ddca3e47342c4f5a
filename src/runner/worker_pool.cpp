#include "runner/worker_pool.h"

#include <algorithm>

#include "core/errors.h"

namespace memprobe {

Worker& WorkerPool::get(const WorkerSpec& spec) {
  constexpr std::size_t kMaxWorkers = 4;
  auto slot = std::find_if(slots_.begin(), slots_.end(), [&](const Slot& other) { return other.spec == spec; });
  if (slot == slots_.end()) slot = slots_.insert(slots_.end(), {spec});
  slots_.splice(slots_.begin(), slots_, slot);
  if (slots_.size() > kMaxWorkers) slots_.pop_back();
  try {
    if (slot->failure.empty() && (!slot->worker || !slot->worker->alive()))
      slot->worker = std::make_unique<Worker>(spec, symbolizer_);
  } catch (const CannotCheck& error) {
    slot->failure = error.what();
  }
  if (!slot->failure.empty()) throw CannotCheck(slot->failure);
  return *slot->worker;
}

void WorkerPool::end_children() {
  for (const Slot& slot : slots_) {
    if (slot.worker) slot.worker->end_child();
  }
}

}  // namespace memprobe
