#pragma once

#include <map>
#include <memory>
#include <string>

#include "memprobe/request.h"
#include "supervisor/process/process.h"

namespace memprobe {

/// In a tool's words, this stands for a temporary folder that lives as long as the worker. A `%` in it is doubled.
inline constexpr const char* kToolFolder = "{folder}";

/// How to start a worker.
struct WorkerSpec {
  WorkerSetup setup;
  std::string heap_library;  ///< preloaded first
  Words preloads;            ///< then these, and then the user's own LD_PRELOAD
  std::string cxx_runtime;   ///< the LibTorch's own, which a preloaded library must not displace with the system's
  std::map<std::string, std::string> environment;
  Words tool;                     ///< the words before the worker's
  bool connects_by_name = false;  ///< for a tool that passes no descriptor on; the setup must not fork
  bool fixed_addresses = false;
  Words host;  ///< a command that loads the worker as a library, in place of its executable

  bool operator==(const WorkerSpec&) const = default;
};

/// Starts the worker, with `control` as its descriptor 3 or else the name of a socket to connect to. Throws
/// CannotCheck.
std::unique_ptr<Process> start_worker(const WorkerSpec& spec, const UniqueFd& control, const std::string& socket_name,
                                      const std::string& tool_folder);

}  // namespace memprobe
