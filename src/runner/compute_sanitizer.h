#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "probes/case.h"
#include "runner/torch_install.h"
#include "runner/worker.h"

namespace memprobe {

/// Runs cases in a worker under NVIDIA's compute-sanitizer. Its silence counts only when the same process then shows it
/// a planted fault and it reports that, the worker says that it finished, and the log has its summary.
class ComputeSanitizer {
 public:
  /// What was seen of a case, or why the sanitizer cannot vouch for it.
  struct Sanitized {
    std::optional<Observation> seen;
    std::string obstacle;
  };

  ComputeSanitizer(Symbolizer& symbolizer, const Settings& settings) : symbolizer_(symbolizer), settings_(settings) {}

  /// Starting takes seconds, so the cases share a process. When anything is amiss they are halved, until it is one's
  /// own.
  std::vector<Sanitized> run(std::span<const Case* const> cases, WorkerSpec spec, const TorchInstall& torch);

 private:
  /// None when there are several cases and they need to be told apart.
  std::optional<std::vector<Sanitized>> run_together(std::span<const Case* const> cases, WorkerSpec spec,
                                                     const std::string& program);

  Symbolizer& symbolizer_;
  const Settings& settings_;
  std::map<SanitizerTool, std::string> unusable_;  ///< why, once that is known
};

}  // namespace memprobe
