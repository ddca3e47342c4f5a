#include "supervisor/process/worker_spec.h"

#include <fmt/format.h>
#include <unistd.h>

#include "common/protocol/channel.h"
#include "supervisor/process/installation.h"

namespace memprobe {
namespace {

/// LD_PRELOAD has no way to quote a blank or a colon, so a library with one in its path goes by descriptor.
void set_preloads(const WorkerSpec& spec, Command& command, std::vector<UniqueFd>& files) {
  const auto entry = [&](const std::string& library) {
    if (library.find_first_of(" :") == std::string::npos) return library;
    command.descriptors.push_back(files.emplace_back(open_regular_file(library)).get());
    return fmt::format("/proc/self/fd/{}", kControlFd + command.descriptors.size() - 1);
  };
  const std::string users = spec.environment.contains("LD_PRELOAD") ? "" : environment_variable("LD_PRELOAD");
  Words entries{entry(spec.heap_library)};
  for (const std::string& library : spec.preloads) entries.push_back(entry(library));
  entries.push_back(users);
  if (!spec.preloads.empty() || !users.empty() || access("/etc/ld.so.preload", R_OK) == 0)
    entries.push_back(entry(spec.cxx_runtime));
  std::erase(entries, "");
  command.environment["LD_PRELOAD"] = join(entries, ":");
}

}  // namespace

std::unique_ptr<Process> start_worker(const WorkerSpec& spec, const UniqueFd& control, const std::string& socket_name,
                                      const std::string& tool_folder) {
  Command command{.environment = spec.environment, .fixed_addresses = spec.fixed_addresses};
  for (const std::string& word : spec.tool)
    command.arguments.push_back(replaced(word, kToolFolder, replaced(tool_folder, "%", "%%")));
  for (const std::string& word : spec.host.empty() ? Words{helper_path("memprobe-worker")} : spec.host)
    command.arguments.push_back(word);
  if (control) command.descriptors.push_back(control.get());
  if (!control) command.arguments.push_back(socket_name);
  if (!spec.tool.empty()) command.environment["TMPDIR"] = tool_folder;
  for (const char* name : {"OMP_NUM_THREADS", "MKL_NUM_THREADS"})
    command.environment[name] = std::to_string(spec.setup.threads);
  std::vector<UniqueFd> files;
  set_preloads(spec, command, files);
  return std::make_unique<Process>(command);
}

}  // namespace memprobe
