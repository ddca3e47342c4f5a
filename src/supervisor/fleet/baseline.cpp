#include "supervisor/fleet/baseline.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>

#include "common/base/errors.h"
#include "common/base/files.h"
#include "common/base/names.h"
#include "common/base/plan_text.h"
#include "supervisor/fleet/old_releases.h"
#include "supervisor/fleet/report_stream.h"
#include "supervisor/fleet/saved_report.h"
#include "supervisor/fleet/saved_result.h"
#include "supervisor/fleet/sources.h"
#include "supervisor/verdict/fingerprint.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

/// A program's finding says itself where it is, so it is known under any command.
std::string key_of(const std::string& id, const Finding& finding) {
  // What `inspect` finds has no stack.
  if (id.starts_with("inspect/") && finding.holder) return "inspected " + finding.holder->path;
  return (finding.program ? "" : id + "\n") + fingerprint(finding, Across::edits);
}

/// A holder's finding is at the line that made the most, which may be another in the next run.
std::string key_of_holder(const Finding& finding) {
  if (finding.kind != FindingKind::leak || !finding.holder || finding.holder->kind == HoldingKind::native ||
      !finding.program)
    return "";
  const std::string line = users_line(finding.program->python_stack);
  return fmt::format("held by {} in {}", finding.holder->path,
                     fs::path(line.substr(0, line.rfind(':'))).filename().string());
}

/// Where a path has `[*]`, a saved one may show the key.
bool is_same_holder(const std::string& saved_key, const std::string& key) {
  std::string pattern;
  for (const char one : key) pattern += {'\\', one};
  return fnmatch(replaced(pattern, R"(\[\*\])", R"(\[*\])").c_str(), saved_key.c_str(), 0) == 0;
}

SavedHeap heap_to_compare_with(const std::string& id, const Json& result) {
  Heap heap = saved_heap(result.at("heap"));
  std::erase_if(heap.holders, [](const HeapHolder& row) { return row.amount.bytes <= 0; });
  for (HeapHolder& row : heap.holders) row.change_bytes.reset();
  return {id, result.at("params").at("pid"), std::move(heap.holders), heap.account.resident_bytes};
}

/// Its own changes are against an earlier baseline, and its holders are not this run's.
Peak peak_to_compare_with(const Json& saved) {
  Peak peak = saved_peak(saved);
  for (PeakSite& site : peak.sites) {
    site.change_bytes.reset();
    site.holder.reset();
  }
  return peak;
}

}  // namespace

void Baseline::read(const Words& paths) {
  for (const Source& source : sources_under(paths)) {
    const bool is_report = source.path.extension() == ".json" || source.path.extension() == ".jsonl";
    if (source.kind != Source::Kind::named && (source.kind != Source::Kind::in_folder || !is_report)) continue;
    const auto bytes = read_input(source.path, ReportStream::kMaxObjectBytes);
    if (!bytes) throw UsageError(with_errno("cannot read the baseline " + quote(source.path.string()), errno));
    try {
      add(*bytes);
    } catch (const UsageError& error) {
      throw UsageError(fmt::format("cannot use the baseline {}: {}", quote(source.path.string()), error.what()));
    }
  }
}

void Baseline::add(std::string_view bytes) {
  bool has_report = false;
  const auto damaged = [](std::string_view text, const ReportStream::Where& where) {
    if (text.find("\"schema\"") == std::string_view::npos) return;  // a line of a log
    throw UsageError(fmt::format("the report that starts on line {} is cut off or damaged", where.line));
  };
  const auto take = [&](std::string_view text, const ReportStream::Where& where) {
    try {
      const Json report = Json::parse(text);
      if (!report.contains("schema")) return;
      require_known_schema(report.at("schema"));
      for (const Json& result : report.value("results", Json::array({report}))) add_result(result);
      has_report = true;
    } catch (const Json::exception&) {
      damaged(text, where);
    }
  };
  Leftovers leftovers;
  ReportStream stream(take, damaged, leftovers);
  stream.feed(decode_text(bytes));
  stream.finish();
  if (!has_report) throw UsageError("it holds no report; write one with --format json or jsonl");
}

void Baseline::add_result(const Json& result) {
  const std::string id =
      id_without_secrets(result.value("id", ""), result.value("/params/command"_json_pointer, Words()));
  std::map<std::string, int> counts;
  for (const char* field : {"findings", "expected_findings"}) {
    for (const Json& finding : result.value(field, Json::array())) {
      const Finding saved = saved_finding(finding);
      ++counts[key_of(id, saved)];
      if (!key_of_holder(saved).empty()) ++counts[key_of_holder(saved)];
    }
  }
  for (const auto& [key, count] : counts) known_[key] = std::max(known_[key], count);
  if (result.contains("heap")) heaps_.push_back(heap_to_compare_with(id, result));
  for (const auto& [field, peaks] : {std::pair("peak", &peaks_), {"device_peak", &device_peaks_}}) {
    if (!result.contains(field)) continue;
    auto peak = std::make_shared<const Peak>(peak_to_compare_with(result.at(field)));
    std::shared_ptr<const Peak>& highest = (*peaks)[id];
    if (!highest || peak->live_bytes > highest->live_bytes) highest = std::move(peak);
  }
}

void Baseline::excuse(Result& result) const {
  if (result.status != Status::fail) return;
  std::map<std::string, int> used;
  std::vector<Finding> fresh;
  for (Finding& finding : result.findings) {
    auto known = known_.find(key_of(result.id, finding));
    const std::vector<Finding> earlier = as_earlier_releases_saw(finding);
    Words keys;
    for (const Finding& one : earlier) keys.push_back(key_of(result.id, one));
    keys.insert(keys.end(), {key_of_holder(finding), key_of_holder(earlier[0])});
    for (const std::string& key : keys) known = known != known_.end() ? known : known_.find(key);
    if (known == known_.end())
      known = std::ranges::find_if(known_, [&, key = key_of_holder(finding)](const auto& one) {
        return is_same_holder(one.first, key) && used[one.first] < one.second;
      });
    const bool held = known != known_.end() && !is_about_peak(finding) && ++used[known->first] <= known->second;
    (held ? result.expected_findings : fresh).push_back(std::move(finding));
  }
  result.findings = std::move(fresh);
  if (!result.findings.empty()) return;
  result.status = result.without_findings.status;
  result.obstacle = result.without_findings.obstacle;
  result.reason = result.without_findings.reason;
  if (result.detectors.empty()) result.detectors = {"process-watch"};
}

}  // namespace memprobe
