#include "supervisor/program/simulation/simulated_job.h"

#include <thread>

#include "common/base/errors.h"
#include "supervisor/libtorch/library_cache.h"
#include "supervisor/program/job_processes.h"

namespace memprobe {
namespace {

std::string before_inherited(const std::string& entry, const char* variable) {
  const std::string inherited = environment_variable(variable);
  return inherited.empty() ? entry : entry + ":" + inherited;
}

/// Libraries find the stand-in by the names of NVIDIA's files, which it has only in this folder.
fs::path link_stand_in(const fs::path& scratch) {
  const fs::path library = helper_path("libmemprobe-simulated-gpu.so");
  fs::path folder = scratch / "driver";
  std::error_code error;
  if (!fs::exists(library, error)) throw CannotCheck(quote(library.string()) + " is missing; install memprobe again");
  if (folder.string().find_first_of(" :") != std::string::npos)
    throw CannotCheck("TMPDIR has a blank or a colon in it, which LD_PRELOAD cannot hold");
  fs::create_directory(folder, error);
  for (const char* name : {"libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1"})
    fs::create_symlink(library, folder / name, error);
  if (error) throw CannotCheck("cannot write to " + quote(folder.string()) + ": " + error.message());
  return folder;
}

void add_ranks(int gpus, std::map<std::string, std::string>& environment) {
  Words numbers;
  for (int gpu = 0; gpu < gpus; ++gpu) numbers.push_back(std::to_string(gpu));
  environment["CUDA_VISIBLE_DEVICES"] = join(numbers, ",");
  for (const char* name : {"RANK", "LOCAL_RANK"}) {
    if (gpus > 1 || !environment_variable(name).empty()) environment[name] = "0";
  }
  if (gpus == 1) return;
  environment.insert({{"WORLD_SIZE", std::to_string(gpus)},
                      {"LOCAL_WORLD_SIZE", std::to_string(gpus)},
                      {"MASTER_ADDR", "127.0.0.1"},
                      {"MASTER_PORT", "29500"}});
}

std::optional<SimulatedEvent> event_in(const SharedState& state, SimulationEvent event) {
  const FirstTime<SimulatedCall>& record = state->simulation_events.at(static_cast<std::size_t>(event));
  if (!record.is_written) return std::nullopt;
  return SimulatedEvent{printable(text_in(record.facts)), python_stack_in(record)};
}

}  // namespace

SimulatedJob::SimulatedJob(const ProgramRequest& request, SharedState& state, Command& command) : state_(state) {
  const FitRequest& fit = request.fit.value();
  const fs::path driver = link_stand_in(state.folder());
  auto& environment = command.environment;
  environment["LD_PRELOAD"] =
      state.settings().preload.data() + (":" + before_inherited(driver / "libcuda.so.1", "LD_PRELOAD"));
  environment["LD_LIBRARY_PATH"] = before_inherited(driver, "LD_LIBRARY_PATH");
  environment["TRITON_LIBCUDA_PATH"] = driver;
  add_ranks(request.options.simulation.gpus, environment);
  // These libraries would try to connect for minutes.
  if (!fit.has_network) environment.insert({{"HF_HUB_OFFLINE", "1"}, {"WANDB_MODE", "disabled"}});
  if (request.trial.tries_expandable_segments) {
    const char* name =
        environment_variable("PYTORCH_ALLOC_CONF").empty() ? "PYTORCH_CUDA_ALLOC_CONF" : "PYTORCH_ALLOC_CONF";
    const std::string inherited = environment_variable(name);
    environment[name] = inherited + (inherited.empty() ? "" : ",") + "expandable_segments:True";
  }
  command.sandbox = {state.folder(), fit.writable, fit.has_network};
  if (request.is_quiet) command.output_file = state.folder() / "output";
}

SimulatedJob::~SimulatedJob() { unlock_layers(state_.folder()); }

void SimulatedJob::answer_with_library() {
  static LibraryCache libraries;  // one that is in no cache must outlast the run
  SimulationState& shared = state_.simulation();
  // The job's other processes wait meanwhile, for as long as the supervisor shows that it is alive.
  const std::jthread heart([this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(10))) state_.beat();
  });
  try {
    const std::string path =
        libraries.get(torch_recipe(TorchLibrary::values, find_torch_at(text_in(shared.torch_folder))));
    // The job's view of the cache may not show a file that is new.
    fs::copy_file(path, state_.folder() / "libmemprobe-values.so");
    (state_.folder() / "libmemprobe-values.so")
        .string()
        .copy(shared.values_library.data(), shared.values_library.size() - 1);
  } catch (const CannotCheck& error) {
    trouble_ = error.trouble();
  } catch (const fs::filesystem_error& error) {
    trouble_ = {Obstacle::failed, error.what()};
  }
  shared.stage = SimulationState::answered;
}

bool SimulatedJob::advance() {
  if (state_->simulation.stage == SimulationState::asked) answer_with_library();
  const int ended = state_->simulation.ended_pid;
  return trouble_ || (ended != 0 && process_file(ended, "maps").empty());
}

void SimulatedJob::add_to(Observation& seen) const {
  constexpr std::size_t kKeptOutputBytes = 2000;
  if (trouble_) throw CannotCheck(*trouble_);
  const SimulationState& shared = state_->simulation;
  ProgramReport& report = seen.program.value();
  report.simulation = {shared.peak_bytes,
                       shared.steps,
                       shared.facts,
                       event_in(state_, SimulationEvent::unknown_call),
                       event_in(state_, SimulationEvent::guessed_size),
                       event_in(state_, SimulationEvent::ended_job)};
  if (shared.ended_pid != 0) report.wait_status = 0;
  const std::string output = read_file(state_.folder() / "output").value_or("");
  seen.process.output_tail = output.substr(output.size() - std::min(output.size(), kKeptOutputBytes));
}

}  // namespace memprobe
