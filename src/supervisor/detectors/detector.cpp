#include "supervisor/detectors/detector.h"

namespace memprobe {

void add_guard_heap(WorkerSpec& spec) {
  spec.setup.watch = Sanitizer::guard;
  spec.heap_library = helper_path("libmemprobe-guard.so");
}

void Detector::count_bytes(WorkerSpec& spec, TorchEnvironment& /*torch*/) { add_guard_heap(spec); }

std::unique_ptr<Task> Detector::start(std::deque<Attempt>& queue, WorkerSpec spec, TorchEnvironment& torch,
                                      WorkerPool& pool) {
  watch_calls(spec, torch);
  auto task =
      std::make_unique<WorkerTask>(queue.front(), spec, pool, [this](const WorkerHandle& worker, Observation& seen) {
        seen.detector = {traits_.checks, traits_.summary};
        read_log(worker, seen);
      });
  queue.pop_front();
  return task;
}

}  // namespace memprobe
