#pragma once

// What `memprobe fit` and the parts of the simulated GPU tell each other.

#include <array>
#include <atomic>
#include <cstdint>

namespace memprobe {

inline constexpr int kMostSimulatedGpus = 64;

struct SimulatedCard {
  std::array<char, 64> name{};     ///< as the driver would give it
  std::int64_t memory_bytes = 0;   ///< as PyTorch sees it; 0 where nothing is simulated
  std::int64_t context_bytes = 0;  ///< that each process takes before its first tensor
  int capability = 0;              ///< 86 for 8.6
  int processors = 0;
  std::int64_t cache_bytes = 0;  ///< L2
};

struct SimulationOptions {
  SimulatedCard card;
  int gpus = 1;
  std::int64_t room_bytes = 0;  ///< at which an allocation fails; a little more or less than the card has, for a margin
  std::int64_t steps = 0;       ///< after which the job is ended; 0 for once its peak has settled
  bool guesses_high = false;    ///< for the values that are not computed
  bool repeats_settled_run = false;  ///< so that, like that run, it makes a trainer evaluate before its last step
};

/// The name of a function or of an operator.
using SimulatedCall = std::array<char, 128>;

/// What is noted, with its Python stack, the first time that it happens.
enum class SimulationEvent : std::uint8_t {
  unknown_call,
  guessed_size,  ///< a number that was not computed may decide a size
  ended_job,
  count,
};

/// Bits for what a job has done.
enum SimulationFact : std::uint32_t {
  kHasValues = 1,  ///< the library that computes small tensors is in place
  kLacksCuda = 2,
  kHasOptimizer = 4,
  kHasEvaluated = 8,  ///< since its first step
  kStepsDiffer = 16,
  kHasConvolved = 32,
  kWasRefused = 64,  ///< more than a workspace that cuDNN can do without
  kHasCommunicated = 128,
  kCardWasFull = 256,
  kHasRunBackward = 512,
  kHasUpdated = 1024,  ///< one of its optimizers has
  kIsRising = 2048,    ///< its latest step made a new high, or kept more; this one comes and goes
};

struct SimulationState {
  struct Process {
    std::atomic<int> pid = 0;
    std::array<std::atomic<std::int64_t>, kMostSimulatedGpus> bytes{};
  };

  std::array<Process, 256> processes;
  std::atomic<std::int64_t> peak_bytes = 0;  ///< of all processes on one card, with their contexts
  std::atomic<std::int64_t> steps = 0;
  std::atomic<std::uint32_t> facts = 0;
  std::atomic<int> ended_pid = 0;
  // A process names its torch package, and waits for the library that is built for that.
  enum Stage : std::uint8_t { unasked, asking, asked, answered };
  std::atomic<Stage> stage = unasked;
  std::array<char, 4096> torch_folder{};
  std::array<char, 4096> values_library{};
};

/// What a thread's next reads of device memory mean. The library for values sets it, and the stand-in follows it.
struct ReadRule {
  enum Kind : std::uint8_t {
    unknown,  ///< the host wants what a kernel would have written
    copy,     ///< the bytes that are there will do
    count,    ///< the host wants the size of an output
  };

  Kind kind = unknown;
  std::int64_t elements = 0;
  const char* operator_name = "";
};

}  // namespace memprobe

// The stand-in's own functions.
#pragma GCC visibility push(default)
extern "C" {
const memprobe::SimulationOptions* memprobe_simulation_options();
memprobe::ReadRule* memprobe_read_rule();
void memprobe_note_fact(std::uint32_t fact);
// These are in the library that `run` preloads, which can read Python's stack and change a library's symbols.
void memprobe_note_event(memprobe::SimulationEvent event, const char* call);
bool memprobe_redirect(const char* name, const void* function);
}
#pragma GCC visibility pop
