#include "supervisor/report/prometheus.h"

#include <fmt/format.h>

#include <cmath>
#include <map>
#include <set>
#include <span>

#include "common/base/names.h"
#include "common/base/text.h"
#include "supervisor/report/tally.h"

namespace memprobe {
namespace {

using Labels = std::vector<std::pair<const char*, std::string>>;

class Gauge {
 public:
  Gauge(const char* name, const char* help) : name_(name), help_(help) {}

  void add(const Labels& labels, double amount) { samples_[key_of(labels)] += amount; }

  void keep_least(const Labels& labels, double value) {
    double& kept = samples_.try_emplace(key_of(labels), value).first->second;
    kept = std::min(kept, value);
  }

  void keep_most(const Labels& labels, double value) {
    double& kept = samples_.try_emplace(key_of(labels), value).first->second;
    kept = std::max(kept, value);
  }

  [[nodiscard]] const char* name() const { return name_; }

  [[nodiscard]] std::string text(const std::string& report_name) const {
    std::string lines =
        samples_.empty() ? "" : fmt::format("# HELP memprobe_{0} {1}\n# TYPE memprobe_{0} gauge\n", name_, help_);
    for (const auto& [labels, value] : samples_)
      lines += fmt::format("memprobe_{}{{{}{}{}}} {}\n", name_, labels, labels.empty() ? "" : ",",
                           key_of({{"report", report_name}}), value);
    return lines;
  }

 private:
  static std::string key_of(const Labels& labels) {
    Words pairs;
    for (const auto& [name, value] : labels) {
      const std::string escaped = replaced(replaced(printable(value), "\\", "\\\\"), "\"", "\\\"");
      pairs.push_back(fmt::format("{}=\"{}\"", name, escaped));
    }
    return join(pairs, ",");
  }

  const char* name_;
  const char* help_;
  std::map<std::string, double> samples_;
};

std::optional<double> metric_of(const Result& result, const char* name) {
  const auto found = result.metrics.find(name);
  return found != result.metrics.end() && found->is_number() ? std::optional(found->get<double>()) : std::nullopt;
}

void add_program_gauges(const Result& result, Gauge& peak, std::span<Gauge> named_as_metrics) {
  if (result.probe != "run" && result.probe != "inspect") return;
  for (std::size_t role = 0; result.peak && role < kRoleNames.size(); ++role)
    peak.add({{"role", kRoleNames.at(role)}}, static_cast<double>(result.peak->roles.at(role)));
  if (const auto bytes = metric_of(result, "peak_live_bytes"); bytes && !result.peak)
    peak.add({{"role", "any"}}, *bytes);
  for (Gauge& gauge : named_as_metrics) {
    if (const auto value = metric_of(result, gauge.name())) gauge.keep_most({}, *value);
  }
}

/// A program's result is that of the host, unless `--device` was given.
const std::string& device_of(const Result& result, bool is_on_device) {
  return is_on_device && result.device == "cpu" && !result.counted_device.empty() ? result.counted_device
                                                                                  : result.device;
}

void add_leaked_bytes(const Result& result, Gauge& leaked) {
  const auto bytes = metric_of(result, "leaked_bytes");
  const bool is_on_device = bytes > 0 && bytes == metric_of(result, "device_leaked_bytes");
  if (bytes) leaked.add({{"device", device_of(result, is_on_device)}}, *bytes);
}

void add_device_roles(const Result& result, Gauge& roles) {
  for (const Peak& peak : result.device_peaks) {
    for (std::size_t role = 0; role < kRoleNames.size(); ++role)
      roles.add({{"device", result.simulated ? result.device : peak.gpu.value()}, {"role", kRoleNames.at(role)}},
                static_cast<double>(peak.roles.at(role)));
  }
}

void add_fit(const Result& result, Gauge& bytes, Gauge& largest) {
  for (const auto& [what, metric] : {std::pair("allocated", "device_peak_bytes"),
                                     {"reserved", "device_reserved_bytes"},
                                     {"total", "device_total_bytes"}}) {
    if (const auto value = metric_of(result, metric))
      bytes.keep_most({{"device", result.device}, {"what", what}}, *value);
  }
  if (const auto value = metric_of(result, "largest_value")) largest.keep_least({{"device", result.device}}, *value);
}

/// A holder's name would make too many series.
void add_held_bytes(const Heap& heap, Gauge& held) {
  std::map<std::pair<std::string, Content>, double> sums;
  for (const HeapHolder& row : heap.holders) sums[{row.device, row.content}] += static_cast<double>(row.amount.bytes);
  for (const auto& [key, bytes] : sums)
    held.keep_most({{"device", key.first}, {"what", kContentNames.at(static_cast<std::size_t>(key.second))}}, bytes);
}

/// For a report that goes to no file. A job goes by its id, which has its command.
std::string name_by_probes(const Report& report) {
  std::set<std::string> names;
  for (const Result& result : report.results)
    names.insert(result.probe == "run" || result.simulated ? result.id : result.probe);
  return join({names.begin(), names.end()}, ",");
}

}  // namespace

std::string format_prometheus(const Report& report, const std::string& file_name) {
  Gauge info("info", "The versions that the last run used.");
  Gauge success("success", "1 if the last run passed, and 0 after a finding or when it could not check.");
  Gauge last_run("last_run_timestamp_seconds", "When the last run started.");
  Gauge written("written_timestamp_seconds", "When this was written, which for a running job is later than its start.");
  Gauge without_torch("without_torch", "1 if a case needed PyTorch, and none was found.");
  Gauge duration("duration_seconds", "How long the last run took.");
  Gauge results("results", "Cases of the last run, by status.");
  Gauge findings("findings", "Findings of the last run, by kind.");
  Gauge alignment("min_alignment_bytes", "The least alignment that an allocator gave.");
  Gauge leaked("leaked_bytes", "What the leak cases leaked in all.");
  Gauge peak("peak_live_bytes", "What was live at the peak of a program; under run --peak, by role.");
  Gauge device_roles("device_peak_live_bytes", "What was live at the peak of each device, by role.");
  Gauge running("running", "1 while the program of run has not ended.");
  Gauge held("held_bytes", "What inspect found in the process that has the most of it.");
  Gauge fit("fit_bytes", "What a job took on a simulated card.");
  Gauge largest("fit_largest_value", "The largest value of {} that fits on a simulated card.");
  // Each is the metric of that name.
  std::array of_job{
      Gauge("live_bytes", "What is live now in the process that has the most."),
      Gauge("resident_bytes", "The resident size of that process."),
      Gauge("job_bytes", "What all processes take now, with a shared page counted once and without files."),
      Gauge("limit_bytes", "What the cgroup or the machine allows the job."),
      Gauge("device_peak_bytes", "The most that tensors took on one device."),
      Gauge("peak_job_bytes", "The most that all processes took."),
      Gauge("leaked_bytes_per_second", "The steady growth of the process that grows most.")};
  Gauge memlock("memlock_limit_bytes", "RLIMIT_MEMLOCK, where there is a limit.");

  info.add(
      {{"version", report.version}, {"torch", join(report.platform.torches, ",")}, {"malloc", report.platform.malloc}},
      1);
  success.add({}, Tally(report).status() == Status::pass ? 1 : 0);
  if (report.partial) running.add({}, 1);
  last_run.add({}, static_cast<double>(report.started_unix_seconds));
  written.add({}, static_cast<double>(report.started_unix_seconds) + std::ceil(report.duration_seconds));
  const auto lacked_torch = [](const Result& one) { return one.obstacle == Obstacle::no_torch; };
  without_torch.add({}, report.platform.torches.empty() && std::ranges::any_of(report.results, lacked_torch) ? 1 : 0);
  duration.add({}, report.duration_seconds);
  for (const Result& result : report.results) {
    for (const std::string& status : status_names()) {
      results.add({{"probe", result.probe}, {"device", result.device}, {"status", status}},
                  status == name_of(result.status) ? 1 : 0);
    }
    for (const Finding& finding : result.findings) {
      const bool is_on_device = finding.buffer && finding.buffer->name == "device-tensors";
      findings.add(
          {{"probe", result.probe}, {"device", device_of(result, is_on_device)}, {"kind", name_of(finding.kind)}}, 1);
    }
    if (result.planted) continue;
    add_program_gauges(result, peak, of_job);
    if (result.simulated) add_fit(result, fit, largest);
    if (result.heap) add_held_bytes(*result.heap, held);
    if (const auto bytes = metric_of(result, "min_alignment_bytes"); bytes > 0) {
      Labels labels{{"device", result.device}, {"allocator", result.params.value("allocator", "")}};
      if (!result.malloc.empty() && result.malloc != report.platform.malloc)
        labels.emplace_back("malloc", result.malloc);
      alignment.keep_least(labels, *bytes);
    }
    add_leaked_bytes(result, leaked);
    add_device_roles(result, device_roles);
    if (const auto bytes = metric_of(result, "memlock_limit_bytes")) memlock.keep_least({}, *bytes);
  }
  const std::string name = file_name.empty() ? name_by_probes(report) : file_name;
  std::string text;
  for (const Gauge* gauge : {&info, &success, &last_run, &written, &without_torch, &duration, &results, &findings,
                             &alignment, &leaked, &peak, &device_roles, &running, &held, &fit, &largest, &memlock})
    text += gauge->text(name);
  for (const Gauge& gauge : of_job) text += gauge.text(name);
  return text;
}

}  // namespace memprobe
