#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/text.h"
#include "memprobe/finding.h"
#include "memprobe/peak.h"
#include "memprobe/request.h"

namespace memprobe {

/// What `--expect` names.
struct Expectation {
  std::optional<FindingKind> kind;  ///< none stands for `rejected`
};

struct IgnoreRule {
  FindingKind kind = FindingKind::crash;
  std::string buffer;  ///< empty for any
};

/// How much the user wants a LibTorch or a GPU to be there.
enum class Need {
  optional,  ///< `check` uses it if the machine has it
  usual,     ///< the cases that the user asked for need it
  required,  ///< `--require` names it
};

/// The options that every probe takes.
struct Settings {
  Words devices;
  Words torches;
  Words libraries;
  Words imports;
  Words plans;  ///< of `hunt --from`
  Words keep;
  Words baselines;                                                    ///< their paths
  std::map<std::string, std::shared_ptr<const Peak>> baseline_peaks;  ///< by the id of their result
  Sanitizer sanitizer = Sanitizer::automatic;
  SanitizerTool tool = SanitizerTool::memcheck;
  std::uint64_t seed = 0;
  int threads = 1;
  std::optional<unsigned> jobs;
  std::optional<double> timeout_seconds;
  std::optional<std::uint64_t> given_max_memory_bytes;
  std::optional<Expectation> expect;
  std::vector<IgnoreRule> ignore;
  std::uint64_t sweep = 0;
  bool shrink = false;
  bool searches = false;         ///< the cases are searches, each of very many runs
  bool rewrites_output = false;  ///< there is an --output, and it is a regular file
  bool records = false;          ///< `run --record`
  bool may_install_torch = true;
  bool strict = false;
  bool writes_profile = false;
  bool data_on_stdout = false;  ///< a report for machines goes there
  bool names_a_gpu = false;     ///< `--device` names one that is not the CPU, and not just `all`
  bool all_devices = false;     ///< it has `all`, which `devices` holds as `cpu` and `cuda`
  Need torch_need = Need::usual;
  Need gpu_need = Need::usual;

  // The session fills in the rest, in a copy for each device.
  std::optional<int> gpu;                       ///< none on the CPU
  std::uint64_t max_memory_bytes = UINT64_MAX;  ///< the given limit, else a share of the machine's free memory
  std::uint64_t page_bytes = 4096;
  std::string back_end;  ///< the type of the device, unless it is the CPU or is reached through NVIDIA's driver

  [[nodiscard]] bool on_back_end() const { return !back_end.empty(); }
  [[nodiscard]] bool on_nvidia() const { return gpu && back_end.empty(); }
  [[nodiscard]] std::string device_type() const { return on_back_end() ? back_end : (gpu ? "cuda" : "cpu"); }
  [[nodiscard]] std::string device_name() const { return device_type() + (gpu ? ":" + std::to_string(*gpu) : ""); }
};

}  // namespace memprobe
