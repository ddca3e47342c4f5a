#pragma once

#include <fstream>
#include <string>

#include "supervisor/detectors/compute_sanitizer/sanitizer_command.h"
#include "supervisor/process/worker_handle.h"

namespace memprobe {

/// A worker under compute-sanitizer, and how much of its log has been judged.
struct SanitizedWorker {
  /// The file in the worker's tool folder that the tool must log to.
  static constexpr const char* kLogName = "log";

  SanitizedWorker(const WorkerSpec& wanted, Symbolizer& symbolizer) : spec(wanted), handle(wanted, symbolizer) {}
  SanitizedWorker(const SanitizedWorker&) = delete;
  SanitizedWorker& operator=(const SanitizedWorker&) = delete;
  ~SanitizedWorker() { keep_sanitizer_log(handle.tool_folder() / kLogName); }

  [[nodiscard]] std::string rest_of_log() const {
    std::ifstream file(handle.tool_folder() / kLogName, std::ios::binary | std::ios::ate);
    const auto size = static_cast<std::size_t>(std::max<std::streamoff>(file.tellg(), 0));
    std::string text(std::min(size - std::min(size, judged_bytes), kMaxSanitizerLogBytes), 0);
    file.seekg(static_cast<std::streamoff>(judged_bytes)).read(text.data(), std::ssize(text));
    return text;
  }

  WorkerSpec spec;
  WorkerHandle handle;
  std::size_t judged_bytes = 0;
  std::int64_t judged_reports = 0;
  std::uint64_t proofs = 0;
};

}  // namespace memprobe
