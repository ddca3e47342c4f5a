#include "supervisor/program/job_processes.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "common/base/files.h"
#include "common/base/numbers.h"
#include "memprobe/program.h"
#include "supervisor/process/foreground.h"
#include "supervisor/process/installation.h"
#include "supervisor/verdict/secrets.h"

namespace memprobe {
namespace {

/// Loading LibTorch takes longer than the first of these.
constexpr double kShortestCensusGapSeconds = 0.05;
constexpr double kLongestCensusGapSeconds = 1;
constexpr double kCensusGapPerCost = 300;

bool runs_libtorch(const std::string& map) {
  return std::ranges::any_of(split(map, '\n'), [](const std::string& line) {
    const std::string_view name = std::string_view(line).substr(line.rfind('/') + 1);
    return line.find(" r-x") != std::string::npos && (name.starts_with("libc10.") || name.starts_with("libc10-"));
  });
}

}  // namespace

std::string process_file(pid_t pid, const char* name) {
  return read_file(fmt::format("/proc/{}/{}", pid, name)).value_or("");
}

std::string layout_of(pid_t pid) {
  constexpr std::size_t kStartOfCode = 24;
  constexpr std::size_t kStartOfStack = 26;
  const std::string stat = process_file(pid, "stat");
  const Words fields = split(stat.substr(stat.rfind(')') + 1), ' ');
  return fields.size() > kStartOfStack ? fields[kStartOfCode] + " " + fields[kStartOfStack] : "";
}

std::string name_of_process(pid_t pid, bool forked, const std::string& rank, pid_t main_pid) {
  if (forked) return fmt::format("forked process {}", pid);
  if (!rank.empty()) return "rank " + rank;
  return pid == main_pid ? "the main process" : fmt::format("process {}", pid);
}

/// Linux also says 0 in the moment when the process or its parent is reaped. By a second reading, that has passed.
std::optional<pid_t> parent_of(pid_t pid) {
  auto parent = keyed_number(process_file(pid, "status"), "PPid");
  if (parent == 0U) parent = keyed_number(process_file(pid, "status"), "PPid");
  return parent ? std::optional(static_cast<pid_t>(*parent)) : std::nullopt;
}

Kinship kinship_of(pid_t pid) {
  std::error_code ignored;
  if (fs::read_symlink("/proc/self", ignored) != std::to_string(getpid())) return Kinship::unknown;
  // An ancestor that ends meanwhile leaves the process to another, so the walk starts again.
  constexpr int kTries = 3;
  for (int tries = 0; tries < kTries && pid > 0; ++tries) {
    for (auto parent = parent_of(pid); parent; parent = parent_of(*parent)) {
      if (*parent == root_of_job()) return pid == getpid() ? Kinship::stranger : Kinship::descendant;
      if (*parent == getpid()) return Kinship::stranger;  // a reader
      if (*parent <= 1) return Kinship::stranger;
    }
  }
  return Kinship::unknown;
}

void Census::take_if_due() {
  const Clock::time_point began = Clock::now();
  if (began < due_) return;
  for (const pid_t pid : members()) examine(pid, known_.at(pid));
  const double gap_seconds = due_ == Clock::time_point() ? 0 : kCensusGapPerCost * seconds_since(began);
  due_ = seconds_from_now(std::clamp(gap_seconds, kShortestCensusGapSeconds, kLongestCensusGapSeconds));
}

Words shown_command_of(pid_t pid) {
  Words command = split(process_file(pid, "cmdline"), '\0');
  std::erase(command, "");
  return without_secrets(command);
}

std::vector<pid_t> Census::members() {
  const std::map<pid_t, Known> earlier = std::exchange(known_, {});
  std::vector<pid_t> members;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator("/proc", ignored)) {
    const auto pid = static_cast<pid_t>(read_integer(entry.path().filename().string()).value_or(0));
    if (pid == 0 || (keeper() != nullptr && pid == keeper()->state->witness)) continue;
    const Known& known = known_[pid] = earlier.contains(pid) ? earlier.at(pid) : Known{kinship_of(pid)};
    if (known.kinship == Kinship::descendant) members.push_back(pid);
  }
  return members;
}

void Census::examine(pid_t pid, Known& known) {
  const std::string image = layout_of(pid) + process_file(pid, "cmdline");  // gVisor gives no layout
  if (image == known.settled_image) return;
  const std::string map = process_file(pid, "maps");
  const auto has = [&](std::string_view part) { return map.find(part) != std::string::npos; };
  if (!has("[stack]")) return;  // it ended while this was being read
  if (has("/libmemprobe-guard-run.so") && !has(kUnwatchedMark)) {
    if (has("/memprobe-state\n")) known.settled_image = image;
  } else if (runs_libtorch(map)) {
    unwatched_.push_back(fmt::format("process {} ({})", pid, abbreviate(join(shown_command_of(pid), " "), 200)));
    known.settled_image = image;
  }
}

}  // namespace memprobe
