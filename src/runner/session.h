#pragma once

#include <functional>
#include <optional>

#include "runner/run_options.h"

namespace memprobe {

/// Hears how many of how many cases are done, from one thread at a time.
using Progress = std::function<void(std::size_t done, std::size_t total)>;

struct Run {
  Report report;
  /// The first failing case that calls an operator.
  std::optional<Outcome> first_failure;
};

/// Plans and runs a probe on each LibTorch and device. Throws UsageError before any case has run, and Interrupted.
Run run_probe(const Planner& plan, const RunOptions& options, const Progress& progress);

}  // namespace memprobe
