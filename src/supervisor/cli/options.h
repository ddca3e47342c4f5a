#pragma once

// What a command line says, and the options that are no probe's own.

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "supervisor/fleet/comparison.h"
#include "supervisor/inspect/inspect.h"
#include "supervisor/probes/table.h"

namespace memprobe {

/// A test runs the example of `run`, and compares its finding.
inline constexpr const char* kExamples = R"(Examples:
  memprobe align --size 2 --alignment 16
  memprobe check
  memprobe fit --gpu h100 -- python train.py
  memprobe run -- python train.py
    use-after-free: read byte 0 of a tensor (1024 bytes) after it was freed
      at train.py:11  print(view.sum())
      freed at train.py:10  batches = list(loader)
  memprobe help topk)";

inline constexpr const char* kExitCodes = "0 passed, 1 a finding or a difference, 2 bad usage, 3 could not check.";

enum class Format { text, json, jsonl, junit, prometheus, html, pprof };

struct Output {
  std::string path;  ///< empty for stdout
  Format format = Format::text;
};

enum class Level { quick, standard, deep };

struct CheckOptions {
  std::optional<Level> level;
  bool requires_torch = false;
  std::map<std::string, std::size_t> required_devices;  ///< how many, by type
  bool list = false;
  Words only;
};

enum class Action { probe, check, ops, compare, report, inspect, prepare, manual };

/// All that a command line says.
struct Invocation {
  Action action = Action::probe;
  Settings settings;
  std::optional<Format> given_format;
  std::vector<Output> outputs;  ///< at least one
  std::string repro;
  std::string record;

  const Probe* probe = nullptr;  ///< for `Action::probe`
  Planner planner;               ///< which holds the probe's own options
  std::function<void(Planner)> take_plan_line;
  CheckOptions check;
  CompareOptions compare;
  InspectOptions inspect;
  std::optional<int> job_pid;  ///< for `Action::report`

  Words operands;      ///< plans, patterns, reports, or the kind of manual
  Words common_words;  ///< the common options that shape a run, each as `--name=value`

  [[nodiscard]] bool runs_program() const { return probe != nullptr && probe->traits.runs_program; }
  [[nodiscard]] bool has_only(std::initializer_list<Format> formats) const {
    return std::ranges::all_of(outputs,
                               [&](const Output& one) { return std::ranges::count(formats, one.format) != 0; });
  }
};

/// A subcommand, and what choosing it means.
struct Choice {
  Subcommand command;
  Action action = Action::probe;
  const Probe* probe = nullptr;
  Planner planner;
  std::string operands;  ///< for its line of usage
  Words common_names;    ///< of the common options that it takes

  [[nodiscard]] bool takes(const std::string& option) const { return std::ranges::count(common_names, option) != 0; }
};

/// Gives each output its format, once all options have been read. Throws UsageError.
void choose_formats(Invocation& target);

/// A `--torch` value that holds in any working directory. A bare name that is no file here is a Python on the PATH.
std::string torch_path(const std::string& text);

/// The options write into `target`, which must outlive them.
std::vector<Option> common_options(Invocation& target);
std::vector<Choice> subcommands(Invocation& target);

/// `npu:1` as its type and its number. Throws UsageError.
std::pair<std::string, std::optional<std::int64_t>> split_device(const std::string& text);

}  // namespace memprobe
