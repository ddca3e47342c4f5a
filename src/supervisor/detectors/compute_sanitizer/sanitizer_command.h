#pragma once

// Finds compute-sanitizer and starts it, for a worker or for a whole program.

#include <map>
#include <string>
#include <vector>

#include "common/base/text.h"
#include "memprobe/sanitizer_tool.h"
#include "supervisor/process/installation.h"

namespace memprobe {

/// It looks among NVIDIA's wheels in these folders of Python packages last. Throws CannotCheck.
std::string find_sanitizer(const std::vector<fs::path>& package_folders);

/// What that version cannot see or gets wrong, as a note; else nothing. The first takes what `--version` prints.
std::string flaws_of_version(const std::string& banner, SanitizerTool tool);
std::string flaws_of_sanitizer(const std::string& sanitizer, SanitizerTool tool);

enum class SanitizerUse {
  batch,    ///< a worker, which the first fault breaks
  search,   ///< a worker that goes on after a fault
  program,  ///< any number of processes, which go on too
};

/// Where a process goes on after a fault, the tool prints this many reports.
inline constexpr int kMostSanitizerReports = 10'000;
inline constexpr std::size_t kMaxSanitizerLogBytes = std::size_t{256} << 20U;

/// The words before those of the program. A `%` in `log_path` must be doubled.
Words sanitizer_command(const std::string& sanitizer, SanitizerTool tool, SanitizerUse use,
                        const std::string& log_path);

/// With PyTorch's caching, tensors share segments and an overrun stays inside one.
std::map<std::string, std::string> environment_without_caching();

/// Copies a log into the folder that MEMPROBE_KEEP_LOGS names, if that is set.
void keep_sanitizer_log(const fs::path& log);

/// "it wrote: ...", for the end of a message.
std::string describe_sanitizer_text(const std::string& text);

}  // namespace memprobe
