#pragma once

#include <nlohmann/json.hpp>

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "memprobe/call.h"
#include "memprobe/finding.h"
#include "memprobe/gpu_info.h"
#include "memprobe/obstacle.h"
#include "memprobe/peak.h"

namespace memprobe {

using Json = nlohmann::ordered_json;

struct MemoryPoint {
  double seconds = 0;  ///< since the program started
  std::int64_t live_bytes = 0;
  std::int64_t resident_bytes = 0;
};

struct JobPoint {
  double seconds = 0;
  std::int64_t bytes = 0;  ///< as `peak_job_bytes` counts them
  std::int64_t shared_bytes = 0;
  std::int64_t descriptors = 0;     ///< the most of one process
  std::int64_t resident_bytes = 0;  ///< of the process that has had the most live bytes
};

/// How the memory of a program went.
struct MemoryCurves {
  std::vector<MemoryPoint> process;  ///< at even steps of its progress
  int pid = 0;
  std::string process_name;   ///< for people
  std::vector<JobPoint> job;  ///< over time
  std::uint64_t processes = 0;
  std::uint64_t job_processes = 0;  ///< at the job's peak, with or without LibTorch
};

/// What a failing result becomes when a baseline holds all its findings.
struct Remainder {
  Status status = Status::pass;
  std::optional<Obstacle> obstacle;
  std::string reason;
};

struct Result {
  std::string id;
  std::string probe;
  std::string device;
  std::string title;  ///< the case in a few words, for people
  Status status = Status::error;
  std::optional<Obstacle> obstacle;  ///< of a `skip` or an `error`
  std::string reason;
  bool strict = false;     ///< if it is skipped or rejected, the run is not green
  bool planted = false;    ///< its faults are memprobe's own, so its figures say nothing of the machine
  bool simulated = false;  ///< its device is a card that was not there
  std::string torch;
  std::string malloc;              ///< of `align`: the library that served it
  std::size_t torch_position = 0;  ///< which of several --torch it ran on
  Json params = Json::object();
  Json metrics = Json::object();
  std::string summary;                        ///< the metrics in a few words, for people
  MemoryCurves curves;                        ///< of `run --leaks`
  std::optional<GrowthBasis> unclear_growth;  ///< by which such a run was too short
  std::optional<Peak> peak;                   ///< of `run --peak`
  std::vector<Peak> device_peaks;             ///< the highest first
  std::optional<Peak> at_refusal;             ///< what was live at a fatal one, where that was not the peak
  std::optional<Heap> heap;                   ///< of `inspect`
  std::vector<std::string> detectors;
  std::string detector_summary;            ///< for people
  std::vector<std::string> cpu_fallbacks;  ///< the operators for which a back end had no kernel of its own
  std::vector<Finding> findings;
  std::vector<Finding> expected_findings;
  std::vector<std::string> notes;
  std::string reproduce;
  std::optional<InputClass> input_class;  ///< in a sweep or a hunt
  /// In a hunt, how many cases it stands for. The first result of an operator has them all.
  std::optional<std::uint64_t> cases;
  // No report shows the rest.
  Remainder without_findings;
  std::string counted_device;   ///< the one that a program had tensors on, if there was just one
  bool device_assert = false;   ///< a kernel refused the input in the way that costs a process
  bool too_slow = false;        ///< it is skipped for passing its tight timeout
  std::vector<Value> returned;  ///< the dtypes and shapes of the outputs, where the case asked for them
  std::string recording;        ///< what record.py wrote in all processes of a program
};

struct Platform {
  std::string host;
  std::string rank;  ///< that a launcher gave this `memprobe run`
  std::string arch;
  std::string kernel;
  std::string libc;
  std::string malloc;
  std::string preload;
  std::uint64_t page_bytes = 0;
  std::string cpu;
  std::vector<std::string> torches;  ///< the version of each LibTorch that the run used
  std::vector<GpuInfo> gpus;
  std::map<std::string, std::string> devices;                  ///< the models of a back end's devices, by their names
  std::map<std::string, std::optional<std::uint64_t>> limits;  ///< by their names in JSON; none for no limit
  std::string cuda_runtime;                                    ///< the CUDA version of the first of them
};

struct Report {
  std::string version;
  std::string started;
  std::int64_t started_unix_seconds = 0;
  double duration_seconds = 0;
  bool partial = false;  ///< it was written before the program of `run` had ended
  Platform platform;
  std::deque<Result> results;
};

}  // namespace memprobe
