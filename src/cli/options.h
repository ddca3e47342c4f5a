#pragma once

// Every subcommand and option as plain data. command_line.cpp hands them to CLI11.

#include <functional>
#include <string>
#include <vector>

#include "probes/align.h"
#include "probes/leak.h"
#include "probes/pin.h"
#include "probes/roialign.h"
#include "probes/topk.h"
#include "runner/run_options.h"

namespace memprobe {

enum class Format { text, json };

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
  Steps steps;  ///< the `OP ARG...` of `op` and `leak`
};

struct Option {
  std::string name;
  std::string value_name;  ///< empty for a flag
  std::string help;
  /// Called for each occurrence. Throws a UsageError that says what it accepts.
  std::function<void(const std::string&)> apply;
};

struct Subcommand {
  std::string name;
  std::string description;
  std::string epilogue;
  std::vector<Option> options;
  bool takes_operator = false;
};

/// A `--torch` value that holds in any working directory. A bare name that is no file here is a Python on the PATH.
std::string torch_path(const std::string& text);

/// The options write into `target`, which must outlive them.
std::vector<Option> common_options(Invocation& target);
std::vector<Subcommand> subcommands(Invocation& target);

}  // namespace memprobe
