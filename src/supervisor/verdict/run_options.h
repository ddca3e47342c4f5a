#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "supervisor/verdict/case.h"

namespace memprobe {

enum class Sanitizer { automatic, guard, valgrind, asan, compute_sanitizer, none };

inline Words sanitizer_names() { return {"auto", "guard", "valgrind", "asan", "compute-sanitizer", "none"}; }
inline std::string name_of(Sanitizer sanitizer) { return sanitizer_names().at(static_cast<std::size_t>(sanitizer)); }

/// The options that every probe takes.
struct RunOptions {
  Words devices;
  Words torches;
  Words libraries;
  Sanitizer sanitizer = Sanitizer::automatic;
  SanitizerTool tool = SanitizerTool::memcheck;
  std::uint64_t seed = 0;
  int threads = 1;
  std::optional<unsigned> jobs;
  std::optional<double> timeout_seconds;
  std::optional<std::uint64_t> max_memory_bytes;
  std::optional<Expectation> expect;
  std::vector<IgnoreRule> ignore;
  std::uint64_t sweep = 0;
  bool shrink = false;
  bool may_install_torch = true;
  bool strict = false;
  bool names_a_gpu = false;  ///< `--device` has `cuda` or `cuda:N`, and not just `all`
  Need torch_need = Need::usual;
  Need gpu_need = Need::usual;  ///< one that is named by its index is never optional
};

/// Turns a probe's own options into cases for one LibTorch. Throws UsageError.
using Planner = std::function<std::vector<Case>(const Catalog&, const Settings&)>;

/// A case and what came of it.
struct Outcome {
  Case planned;
  Result result;
};

}  // namespace memprobe
