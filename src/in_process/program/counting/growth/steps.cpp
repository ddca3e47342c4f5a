#include "in_process/program/counting/growth/steps.h"

#include "in_process/program/python/frames.h"
#include "in_process/program/python/interpreter.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

constexpr std::size_t kMostTensorsCompared = 32'768;
constexpr std::size_t kLeastRepeats = 3;

constinit struct {
  std::atomic<std::size_t> tensors;
  std::atomic<std::size_t> first_compared;  ///< the tensors from this one on are written down, as far as there is room
  std::array<std::atomic<std::uint32_t>, kMostTensorsCompared> hashes;
  std::array<std::uint16_t, kMostTensorsCompared> borders;  ///< scratch, under the lock of the counts
} steps{};

/// By the prefix function of Knuth, Morris and Pratt.
std::size_t shortest_period(std::size_t count) {
  for (std::size_t i = 1; i < count; ++i) {
    std::uint16_t length = steps.borders[i - 1];
    while (length != 0 && steps.hashes[i] != steps.hashes[length]) length = steps.borders[length - 1];
    steps.borders[i] = steps.hashes[i] == steps.hashes[length] ? static_cast<std::uint16_t>(length + 1) : length;
  }
  return count - steps.borders[count - 1];
}

}  // namespace

void note_tensor_of_step(std::uint64_t bytes) {
  const std::size_t place = steps.tensors.fetch_add(1, std::memory_order_relaxed) - steps.first_compared;
  if (place >= kMostTensorsCompared) return;
  const RecursionGuard guard;
  steps.hashes[place].store(static_cast<std::uint32_t>(mix(python_stack_key(python_thread()), bytes)),
                            std::memory_order_relaxed);
}

std::int64_t tensors_so_far() { return static_cast<std::int64_t>(steps.tensors.load()); }

/// It compares a fifth of the run so far, since a shorter part could lie within one step's many like layers.
std::int64_t tensors_per_step(History& history) {
  const std::size_t count = steps.tensors;
  const std::size_t wanted = std::min(std::max(steps.first_compared / 4, kLeastRepeats), kMostTensorsCompared);
  if (count >= steps.first_compared + wanted) {
    const std::size_t period = shortest_period(wanted);
    history.step_tensors = period * kLeastRepeats <= wanted ? period : 0;
    steps.first_compared = wanted < kMostTensorsCompared ? count : count + count / 4;
  }
  return static_cast<std::int64_t>(history.step_tensors);
}

void forget_steps() { steps.tensors = steps.first_compared = 0; }

}  // namespace memprobe::guard
