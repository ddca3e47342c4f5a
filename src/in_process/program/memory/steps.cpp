#include "in_process/program/memory/steps.h"

#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/python.h"
#include "in_process/program/runtime/python_frames.h"

namespace memprobe::guard {
namespace {

constexpr std::size_t kMostTensorsCompared = 32'768;
constexpr std::size_t kLeastRepeats = 3;

constinit std::atomic<std::size_t> tensor_count = 0;
/// The tensors from this one on are written down, as far as there is room.
constinit std::atomic<std::size_t> first_compared = 0;
constinit std::array<std::atomic<std::uint32_t>, kMostTensorsCompared> tensor_hashes{};
constinit std::size_t latest_period = 0;

/// By the prefix function of Knuth, Morris and Pratt.
std::size_t shortest_period(std::size_t count) {
  static constinit std::array<std::uint16_t, kMostTensorsCompared> border{};
  for (std::size_t i = 1; i < count; ++i) {
    std::uint16_t length = border[i - 1];
    while (length != 0 && tensor_hashes[i] != tensor_hashes[length]) length = border[length - 1];
    border[i] = tensor_hashes[i] == tensor_hashes[length] ? static_cast<std::uint16_t>(length + 1) : length;
  }
  return count - border[count - 1];
}

}  // namespace

void note_tensor_of_step(std::uint64_t bytes) {
  const std::size_t place = tensor_count.fetch_add(1, std::memory_order_relaxed) - first_compared;
  if (place >= kMostTensorsCompared) return;
  const RecursionGuard guard;
  tensor_hashes[place].store(static_cast<std::uint32_t>(mix(python_stack_key(python_thread()), bytes)),
                             std::memory_order_relaxed);
}

std::int64_t tensors_so_far() { return static_cast<std::int64_t>(tensor_count.load()); }

/// It compares a fifth of the run so far, since a shorter part could lie within one step's many like layers.
std::int64_t tensors_per_step() {
  const std::size_t count = tensor_count;
  const std::size_t wanted = std::min(std::max(first_compared / 4, kLeastRepeats), kMostTensorsCompared);
  if (count >= first_compared + wanted) {
    const std::size_t period = shortest_period(wanted);
    latest_period = period * kLeastRepeats <= wanted ? period : 0;
    first_compared = wanted < kMostTensorsCompared ? count : count + count / 4;
  }
  return static_cast<std::int64_t>(latest_period);
}

void forget_steps() { tensor_count = first_compared = latest_period = 0; }

}  // namespace memprobe::guard
