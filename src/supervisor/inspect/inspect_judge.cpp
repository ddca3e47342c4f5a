#include "supervisor/inspect/inspect_judge.h"

#include <fmt/format.h>

#include <filesystem>

#include "common/base/numbers.h"
#include "common/layouts/python_layout.h"
#include "supervisor/probes/run/growth_words.h"
#include "supervisor/verdict/case.h"

namespace memprobe {
namespace {

constexpr std::int64_t kUsualToleranceBytes = 1 << 20;

Trouble trouble_with(const InspectedProcess& process) {
  const auto& [pid, detail] = std::tie(process.pid, process.failure.detail);
  switch (process.failure.trouble) {
    case LookTrouble::not_permitted:
      return {Obstacle::failed, fmt::format("memprobe may not read the memory of process {}. {}", pid, detail)};
    case LookTrouble::no_python:
      return {Obstacle::not_applicable,
              fmt::format("process {} has no Python. Give the pid of one that has, or start a program that uses "
                          "LibTorch by itself as: memprobe run --leaks -- COMMAND...",
                          pid)};
    case LookTrouble::no_interpreter:
      return {Obstacle::failed, fmt::format("process {} has loaded {}, but no interpreter was found in it. It may be "
                                            "starting or ending. A debug build of Python cannot be read",
                                            pid, detail)};
    case LookTrouble::unknown_layout:
      return {Obstacle::unsupported,
              fmt::format("memprobe does not know the layout of {}. It reads CPython 3.8 to 3.{}, so use one of those, "
                          "or a newer memprobe",
                          detail, kNewestPython)};
    case LookTrouble::no_memory:
      return {Obstacle::over_budget,
              "the machine or memprobe's cgroup had too little memory left to read the objects. "
              "That takes 100 MiB, and 60 bytes for each object"};
    default: return {Obstacle::failed, fmt::format("reading the objects of process {} was cut short", pid)};
  }
}

void set_trouble(const Trouble& trouble, bool is_skipped, Result& result) {
  result.status = is_skipped ? Status::skip : Status::error;
  result.obstacle = trouble.obstacle;
  result.reason = trouble.reason;
}

std::string words_for(const SteadyRise& rise) { return describe_rise({.bytes = rise.bytes, .seconds = rise.seconds}); }

Finding leak_of(const HolderGrowth& growth, const InspectedProcess& process) {
  const HeapHolder& row = growth.row;
  const std::string advice = advice_for(row);
  const char* content = kContentNames.at(static_cast<std::size_t>(row.content));
  return {.kind = FindingKind::leak,
          .message = fmt::format("{}{} grew by {}{}{}", content, row.device == "cpu" ? "" : " on " + row.device,
                                 words_for(growth.rise),
                                 row.holder.kind == HoldingKind::native ? ", and no Python object leads to them" : "",
                                 advice.empty() ? "" : "; " + advice),
          .buffer = Buffer{row.device == "cpu" ? content : "device-tensors", growth.rise.bytes},
          .program = ProgramPlace{.pid = process.pid},
          .holder = row.holder,
          .growth = GrowthBasis{GrowthRule::steady_rise, process.looks[0].seconds, process.looks.back().seconds}};
}

std::string note_on(const HolderGrowth& growth, std::int64_t tolerance_bytes) {
  const std::string start = fmt::format("{} grew by {}", growth.row.holder.path, words_for(growth.rise));
  switch (growth.cause) {
    case GrowthCause::bounded:
      return fmt::format("{}, and has {} of the {} entries that it may have", start, growth.row.holder.entries,
                         growth.row.most_entries);
    case GrowthCause::in_a_call: return start + ", within a call that has not returned yet";
    case GrowthCause::levelled:
      return fmt::format("{} grew by {} and then stopped, as a cache does that is full, or a leak when work stops",
                         growth.row.holder.path, roughly_size(growth.rise.bytes));
    case GrowthCause::leak: break;
  }
  return start + ", within the --tolerance of " + describe_size(static_cast<std::uint64_t>(tolerance_bytes));
}

void judge_growth(const InspectedProcess& process, std::int64_t tolerance_bytes, Result& result) {
  const double seconds = process.looks.back().seconds - process.looks[0].seconds;
  std::int64_t leaked_bytes = 0;
  for (const HolderGrowth& growth : growing_holders(process.looks)) {
    const bool is_over = growth.rise.bytes > tolerance_bytes;
    if (growth.cause == GrowthCause::leak && is_over) {
      result.findings.push_back(leak_of(growth, process));
      leaked_bytes += growth.rise.bytes;
    } else if (is_over || (growth.cause == GrowthCause::leak && growth.rise.bytes >= kLeastNotedRiseBytes)) {
      result.notes.push_back(note_on(growth, tolerance_bytes));
    }
  }
  result.metrics["leaked_bytes_per_second"] = rate_of({.bytes = leaked_bytes, .seconds = seconds});
  result.summary +=
      fmt::format(", and no holder grew steadily over {} looks in {:.3g} s", process.looks.size(), seconds);
  if (!result.findings.empty()) result.status = Status::fail;
  // What a leak's objects point to, and the gaps between its blocks, grow with it.
  if (const auto rise = unexplained_growth(process.looks); rise && rise->bytes > tolerance_bytes + leaked_bytes) {
    result.summary += ", but other memory did";
    result.notes.push_back(
        fmt::format("memory that no holder explains grew by {}. It may be a native library's, or "
                    "gaps in malloc's heap; memprobe run --leaks tells which, and names the line",
                    words_for(*rise)));
  }
}

void judge_watch(const InspectedProcess& process, const InspectOptions& options, Result& result) {
  result.metrics["looks"] = process.looks.size();
  for (const auto& [seconds, heap, duration] : process.looks)
    result.curves.process.push_back({seconds, heap.live_bytes(), heap.account.resident_bytes});
  result.curves.pid = process.pid;
  result.curves.process_name = fmt::format("process {}", process.pid);
  if (process.has_ended) result.notes.push_back(fmt::format("process {} ended during the watch", process.pid));
  if (process.looks.size() >= kLeastWatchLooks)
    return judge_growth(process, options.tolerance_bytes.value_or(kUsualToleranceBytes), result);
  const bool is_ending = process.has_ended || process.failure.trouble == LookTrouble::no_interpreter;
  if (!is_ending && process.failure.trouble != LookTrouble::none)
    return set_trouble(trouble_with(process), false, result);
  set_trouble({Obstacle::too_short,
               fmt::format("process {} {} during the watch, and had {} of the {} looks that a "
                           "verdict on its growth needs",
                           process.pid, is_ending ? "ended" : "started", process.looks.size(), kLeastWatchLooks)},
              process.parent != 0, result);
}

Result labelled(const InspectedProcess& process, const InspectOptions& options) {
  const std::string program = program_in(process.command);
  Result result{.id = case_id("inspect", {.name = (process.parent != 0 ? "child," : "") + program}, "cpu"),
                .probe = "inspect",
                .device = "cpu",
                .title = fmt::format("process {}, {}", process.pid, program),
                .params = {{"pid", process.pid}, {"program", program}}};
  if (process.parent != 0) result.params["parent_pid"] = process.parent;
  if (!options.core.empty()) result.params["core"] = options.core;
  Words words{"memprobe", "inspect", options.core.empty() ? std::to_string(process.pid) : options.core};
  if (options.watch_seconds) {
    result.params["watch_seconds"] = *options.watch_seconds;
    words.insert(words.end(), {"--watch", fmt::format("{}", *options.watch_seconds)});
  }
  if (options.tolerance_bytes)
    words.insert(words.end(), {"--tolerance", format_size(static_cast<std::uint64_t>(*options.tolerance_bytes))});
  result.reproduce = shell_command(words);
  return result;
}

}  // namespace

std::string program_in(const Words& command) {
  const auto name_of = [](const std::string& path) {
    return abbreviate(printable(std::filesystem::path(path).filename().string()), 60);
  };
  // A program that has set its title has all of that in one word.
  const Words words = command.size() == 1 ? split(command[0], ' ') : command;
  if (words.empty()) return "?";
  std::string name = name_of(words[0]);
  if (name.ends_with(':') && words.size() > 1) return name + " " + name_of(words[1]);
  if (!name.starts_with("python")) return name;
  for (auto word = words.begin() + 1; word != words.end(); ++word) {
    if (!word->starts_with('-')) return name + " " + name_of(*word);
    const std::size_t letter = word->starts_with("--") ? std::string::npos : word->find_first_of("cmWX");
    if (letter == std::string::npos) continue;
    const bool value_follows = letter + 1 == word->size() && word + 1 != words.end();
    if ((*word)[letter] == 'c') return name + " -c";
    if ((*word)[letter] == 'm') return name + " -m " + name_of(value_follows ? word[1] : word->substr(letter + 1));
    if (value_follows) ++word;
  }
  return name;
}

Result judge_inspected(const InspectedProcess& process, const InspectOptions& options, bool has_python_beside) {
  Result result = labelled(process, options);
  if (process.looks.empty()) {
    const bool is_skipped = has_python_beside && process.failure.trouble == LookTrouble::no_python;
    set_trouble(is_skipped ? Trouble{Obstacle::not_applicable, "it has no Python"} : trouble_with(process), is_skipped,
                result);
    return result;
  }
  Heap& heap = result.heap.emplace(process.looks.back().heap);
  result.status = Status::pass;
  result.detectors = {"heap-reader"};
  result.torch = heap.torch;
  result.metrics = {
      {"resident_bytes", heap.account.resident_bytes}, {"live_bytes", heap.live_bytes()}, {"objects", heap.objects}};
  if (process.own_bytes) result.metrics["own_bytes"] = *process.own_bytes;
  result.summary =
      roughly_size(heap.account.resident_bytes) + (options.core.empty() ? " resident" : " in the core file");
  if (options.watch_seconds) {
    add_changes(process.looks[0].heap.holders, heap.holders);
    judge_watch(process, options, result);
  }
  heap.holders = listed_holders(std::move(heap.holders));
  return result;
}

}  // namespace memprobe
