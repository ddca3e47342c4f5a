#include <algorithm>
#include <set>

#include "common/base/errors.h"
#include "common/base/names.h"
#include "common/base/numbers.h"
#include "supervisor/cli/options.h"
#include "supervisor/detectors/table.h"
#include "supervisor/process/installation.h"

namespace memprobe {
namespace {

constexpr std::int64_t kMaxParallel = 1024;

void add_devices(const std::string& text, Settings& settings) {
  Words& devices = settings.devices;
  for (std::string device : split(lowercase(text), ',')) {
    const auto [type, index] = split_device(device);
    if (index) device = type + ":" + std::to_string(*index);
    settings.all_devices = settings.all_devices || device == "all";
    settings.names_a_gpu = settings.names_a_gpu || (device != "cpu" && device != "all");
    for (const std::string& each : device == "all" ? Words{"cpu", "cuda"} : Words{device}) {
      if (std::find(devices.begin(), devices.end(), each) == devices.end()) devices.push_back(each);
    }
  }
}

Words format_names() { return {"text", "json", "jsonl", "junit", "prometheus", "html", "pprof"}; }

void set_format(Format format, Invocation& target) {
  if (target.given_format.value_or(format) != format)
    throw UsageError(
        "another format has been given already. For several, repeat --output with files such as a.json and a.html");
  target.given_format = format;
}

Format format_of_file(const std::string& path) {
  for (const auto& [patterns, format] : {std::pair("*.json", Format::json),
                                         {"*.jsonl *.ndjson", Format::jsonl},
                                         {"*.xml", Format::junit},
                                         {"*.prom", Format::prometheus},
                                         {"*.html *.htm", Format::html},
                                         {"*.pb.gz *.pprof", Format::pprof}}) {
    if (matches_any(patterns, lowercase(path))) return format;
  }
  return Format::text;
}

Words expectation_names() {
  Words names = finding_kind_names();
  names.back() = "rejected";  // in place of `unexpected`, which only an expectation can give
  return names;
}

Expectation parse_expectation(const std::string& text) {
  const Words choices = expectation_names();
  const std::size_t index = parse_choice(text, choices);
  return {index + 1 == choices.size() ? std::nullopt : std::optional(static_cast<FindingKind>(index))};
}

void add_ignore_rules(const std::string& text, std::vector<IgnoreRule>& rules) {
  for (const std::string& rule : split(text, ',')) {
    const auto colon = rule.find(':');
    rules.push_back(
        {parse_finding_kind(rule.substr(0, colon)), colon == std::string::npos ? "" : rule.substr(colon + 1)});
    if (colon != std::string::npos && rules.back().buffer.empty())
      throw UsageError("write KIND or KIND:BUFFER, such as out-of-bounds-read:input");
  }
}

std::uint64_t parse_count(const std::string& text, std::int64_t least, std::int64_t most) {
  return static_cast<std::uint64_t>(parse_integer(text, least, most));
}

std::uint64_t parse_memory_limit(const std::string& text) {
  const std::int64_t bytes = parse_size(text);
  if (bytes == 0) throw UsageError("no case runs in 0 bytes; write a size such as 4GiB");
  return static_cast<std::uint64_t>(bytes);
}

}  // namespace

std::pair<std::string, std::optional<std::int64_t>> split_device(const std::string& text) {
  const std::size_t colon = text.find(':');
  const std::string type = text.substr(0, colon);
  const auto number = colon == std::string::npos ? std::nullopt : read_integer(text.substr(colon + 1));
  if (type == "meta") throw UsageError("meta has no memory to check");
  if (type.empty() || type.find_first_not_of("abcdefghijklmnopqrstuvwxyz_") != std::string::npos ||
      (colon != std::string::npos && (number.value_or(-1) < 0 || type == "cpu" || type == "all")))
    throw UsageError(quote(text) + " is not one of cpu, cuda, cuda:N, all, or another TYPE or TYPE:N");
  return {type, number};
}

void choose_formats(Invocation& target) {
  if (target.outputs.empty()) target.outputs.emplace_back();
  std::set<std::string> paths;
  for (Output& output : target.outputs) {
    output.format = target.given_format.value_or(format_of_file(output.path));
    if (!paths.insert(output.path.empty() ? "" : absolute_path(output.path)).second)
      throw UsageError("--output names " + quote(output.path.empty() ? "-" : output.path) + " twice");
  }
}

std::string torch_path(const std::string& text) {
  std::error_code ignored;
  return text.find('/') == std::string::npos && !fs::exists(text, ignored) ? text : absolute_path(text);
}

std::vector<Option> common_options(Invocation& target) {
  Settings& settings = target.settings;
  return {
      {"--device",
       "LIST",
       "Where to run: cpu (default), all, or a type such as cuda, xpu or npu for each of its devices, or TYPE:N",
       [&](Text text) { add_devices(text, settings); },
       {"cpu", "cuda", "xpu", "all"}},
      {"--torch", "PATH",
       "A venv or conda prefix, Python, torch package folder or unpacked LibTorch; repeat to compare (env "
       "MEMPROBE_TORCH)",
       [&](Text text) { settings.torches.push_back(torch_path(text)); }},
      {"--load", "LIB", "A shared library of custom operators; may repeat",
       [&](Text text) { settings.libraries.push_back(absolute_path(text)); }},
      {"--import", "MODULE", "The libraries of custom operators that importing this Python module loads; may repeat",
       [&](Text text) { append(settings.imports, {text}); }},
      {"--sanitizer", "NAME",
       "auto (default): guard on the CPU, compute-sanitizer[:memcheck|initcheck|racecheck|synccheck] on a GPU. "
       "All but run also take valgrind, asan (for a --load library built with it) and none",
       [&](Text text) { set_sanitizer(text, settings); }, sanitizer_names()},
      {"--format", "NAME",
       "text (default), json, jsonl, junit, prometheus, html, or for a peak, leaks, fit and inspect pprof",
       [&](Text text) { set_format(static_cast<Format>(parse_choice(text, format_names())), target); }, format_names()},
      {"--json", "", "Short for --format json", [&](Text) { set_format(Format::json, target); }},
      {"--output", "FILE",
       "Write to this file; may repeat. A report takes its format from the suffix, unless one is given. {host} and "
       "{rank} are filled in",
       [&](Text text) { target.outputs.push_back({text == "-" ? "" : text}); }},
      {"--sweep", "N", "Run N cases, the given one and edge cases around it; fold and shrink the findings",
       [&](Text text) { settings.sweep = parse_count(text, 1, kMaxCases); }},
      {"--shrink", "", "Shrink each finding to the smallest case that shows it, as --sweep does",
       [&](Text) { settings.shrink = true; }},
      {"--keep", "ARG", "Hold the argument of that name fixed in a sweep, a shrink or a hunt; may repeat",
       [&](Text text) { append(settings.keep, split(text, ',')); }},
      {"--repro", "FILE.py", "Write a stand-alone PyTorch script for the first finding",
       [&](Text text) { target.repro = text; }},
      {"--expect", "KIND", "Count that kind of finding, or 'rejected', as a pass, and any other outcome as a fail",
       [&](Text text) { settings.expect = parse_expectation(text); }, expectation_names()},
      {"--ignore", "KIND[:BUFFER]", "Accept a known finding and keep checking the rest; may repeat",
       [&](Text text) { add_ignore_rules(text, settings.ignore); }, finding_kind_names()},
      {"--strict", "",
       "Exit with 3 when a case is skipped or rejected; for compare, with 1 when all hosts share a failure",
       [&](Text) { settings.strict = true; }},
      {"--seed", "N", "The same seed gives the same inputs (default 0)",
       [&](Text text) { settings.seed = parse_count(text, 0, INT64_MAX); }},
      {"--threads", "N", "Threads for the kernels (default 1)",
       [&](Text text) { settings.threads = static_cast<int>(parse_count(text, 1, kMaxParallel)); }},
      {"--jobs", "N",
       "Workers that run cases side by side (default 1; for a large sweep or a hunt, one a core, up to 8)",
       [&](Text text) { settings.jobs = static_cast<unsigned>(parse_count(text, 1, kMaxParallel)); }},
      {"--timeout", "TIME",
       "When a call counts as a hang (default 10s, and 1s more for each 2 MiB of the case), or when a program is ended "
       "(default: never)",
       [&](Text text) { settings.timeout_seconds = parse_seconds(text); }},
      {"--max-memory", "SIZE", "The most that a case may use (default: half of what the machine or cgroup has free)",
       [&](Text text) { settings.given_max_memory_bytes = parse_memory_limit(text); }},
  };
}

}  // namespace memprobe
