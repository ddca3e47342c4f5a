#pragma once

// Every subcommand and option as plain data. command_line.cpp hands them to CLI11.

#include <functional>
#include <string>
#include <vector>

#include "supervisor/fleet/comparison.h"
#include "supervisor/probes/align/align.h"
#include "supervisor/probes/leak/leak.h"
#include "supervisor/probes/pin/pin.h"
#include "supervisor/probes/roialign/roialign.h"
#include "supervisor/probes/topk/topk.h"
#include "supervisor/verdict/run_options.h"

namespace memprobe {

inline constexpr const char* kExitCodes = "0 passed, 1 a finding or a difference, 2 bad usage, 3 could not check.";

enum class Format { text, json, jsonl, junit, prometheus };

enum class Level { quick, standard, deep };

struct CheckOptions {
  std::optional<Level> level;
  bool requires_torch = false;
  std::size_t required_gpus = 0;
  bool list = false;
  Words only;
};

/// All that a command line says.
struct Invocation {
  std::string subcommand;
  RunOptions run;
  Format format = Format::text;
  std::string output;
  std::string repro;

  AlignOptions align;
  LeakOptions leak;
  TopkOptions topk;
  RoiAlignOptions roialign;
  PinOptions pin;
  bool quick_selftest = false;
  CheckOptions check;
  CompareOptions compare;

  Words operands;      ///< plans or reports
  Words common_words;  ///< the common options that shape a run, each as `--name=value`
  Steps steps;         ///< the `OP ARG...` of `op` and `leak`
};

struct Option {
  std::string name;
  std::string value_name;  ///< empty for a flag
  std::string help;
  /// Called for each occurrence. Throws a UsageError that says what it accepts.
  std::function<void(const std::string&)> apply;
  Words choices;  ///< for shells to complete
};

/// What a subcommand takes besides options.
enum class Operands { none, calls, words };

struct Subcommand {
  std::string name;
  std::string description;
  std::string epilogue;
  std::vector<Option> options;
  Operands operands = Operands::none;
};

/// Whether the subcommand is a probe, as opposed to one that runs or reads others.
bool runs_cases(const std::string& subcommand);

/// A `--torch` value that holds in any working directory. A bare name that is no file here is a Python on the PATH.
std::string torch_path(const std::string& text);

/// The options write into `target`, which must outlive them.
std::vector<Option> common_options(Invocation& target);
std::vector<Subcommand> subcommands(Invocation& target);

}  // namespace memprobe
