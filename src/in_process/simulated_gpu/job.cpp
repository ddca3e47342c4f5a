// The stand-in's link to the supervisor, and what simulation.py calls.

#include <chrono>
#include <string_view>
#include <thread>

#include "in_process/program/runtime/state_file.h"
#include "in_process/simulated_gpu/gpu.h"

#pragma weak memprobe_note_event

namespace memprobe::gpu {
namespace {

struct Link {
  const ProgramSettings* settings = guard::map_settings();
  ProgramState* state = guard::map_state(settings);
};

const Link& link_to_job() {
  static const Link link;
  return link;
}

void note(SimulationEvent event, const char* call) {
  if (memprobe_note_event != nullptr) memprobe_note_event(event, call);
}

}  // namespace

const SimulationOptions& options() {
  static constexpr SimulationOptions kNone{.gpus = 0};
  const Link& link = link_to_job();
  return link.state != nullptr && link.settings->options.simulates() ? link.settings->options.simulation : kNone;
}

SimulationState& state() {
  static SimulationState unheard;
  return link_to_job().state != nullptr ? link_to_job().state->simulation : unheard;
}

int not_simulated(const char* call, int status) {
  note(SimulationEvent::unknown_call, call);
  return status;
}

STAND_IN void memprobe_note_unknown(const char* call) { not_simulated(call); }
STAND_IN void memprobe_note_step(int number, bool is_rising) {
  state().steps = number;
  is_rising ? state().facts |= kIsRising : state().facts &= ~kIsRising;
}

STAND_IN std::int64_t memprobe_asked_steps() { return options().steps; }
STAND_IN int memprobe_repeats_settled_run() { return options().repeats_settled_run ? 1 : 0; }

/// PyTorch tries the workspaces of a convolution from the largest down, so a refusal there may be no failure.
STAND_IN void memprobe_note_refusal() {
  if (std::strstr(memprobe_read_rule()->operator_name, "conv") == nullptr) memprobe_note_fact(kWasRefused);
}

STAND_IN void memprobe_end_job() {
  note(SimulationEvent::ended_job, "");
  state().ended_pid = getpid();
}

/// Null if the supervisor has none. It may have to compile one first.
STAND_IN const char* memprobe_values_library(const char* torch_folder) {
  constexpr auto kPatience = std::chrono::minutes(16);
  SimulationState& shared = state();
  if (auto stage = SimulationState::unasked; shared.stage.compare_exchange_strong(stage, SimulationState::asking)) {
    std::string_view(torch_folder).copy(shared.torch_folder.data(), shared.torch_folder.size() - 1);
    shared.stage = SimulationState::asked;
  }
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (shared.stage != SimulationState::answered && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  if (shared.stage != SimulationState::answered || shared.values_library[0] == 0) return nullptr;
  if (std::strcmp(shared.torch_folder.data(), torch_folder) == 0) return shared.values_library.data();
  not_simulated("a second install of PyTorch in one job");
  return nullptr;
}

}  // namespace memprobe::gpu

const memprobe::SimulationOptions* memprobe_simulation_options() { return &memprobe::gpu::options(); }

memprobe::ReadRule* memprobe_read_rule() {
  static thread_local memprobe::ReadRule rule;
  return &rule;
}

void memprobe_note_fact(std::uint32_t fact) { memprobe::gpu::state().facts |= fact; }
