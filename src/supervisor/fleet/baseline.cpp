#include "supervisor/fleet/baseline.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>

#include "common/base/errors.h"
#include "common/base/files.h"
#include "common/base/names.h"
#include "common/base/plan_text.h"
#include "supervisor/fleet/report_stream.h"
#include "supervisor/fleet/sources.h"
#include "supervisor/probes/run/run.h"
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

Finding as_named_by_0_2_0(Finding finding) {
  for (Frame& frame : finding.stack) {
    if (!frame.cxx_name.empty()) frame.function = frame.cxx_name;
  }
  return finding;
}

/// That version kept 4 KiB of a Python stack, so it may not have seen a line of the user's that lies deep.
Finding as_cut_by_0_2_0(Finding finding) {
  constexpr std::ptrdiff_t kFramesThatFitted = 16;
  if (!finding.program) return finding;
  Stack& stack = finding.program->python_stack;
  if (std::ranges::find_if(stack, is_users_python_frame) - stack.begin() >= kFramesThatFitted) stack.clear();
  return finding;
}

/// That version took no installed package for the user's, and did not lead back from compiled code.
Finding as_owned_by_0_3_0(Finding finding) {
  if (!finding.program) return finding;
  std::erase_if(finding.program->python_stack, [](const Frame& one) { return one.is_compiled; });
  for (Frame& frame : finding.program->python_stack) frame.is_own = false;
  return finding;
}

Stack saved_stack(const Json& finding, const char* field) {
  Stack stack;
  for (const Json& frame : finding.value(field, Json::array())) {
    stack.push_back({frame.at("function"), frame.at("module"), frame.value("file", ""), frame.value("line", 0),
                     frame.value("source", ""), "", frame.value("cell", 0U), frame.value("own", false),
                     frame.value("compiled", false)});
  }
  return stack;
}

Finding saved_finding(const Json& saved) {
  Finding finding{.kind = parse_finding_kind(saved.at("kind").get<std::string>()),
                  .stack = saved_stack(saved, "stack")};
  if (saved.contains("buffer")) finding.buffer = Buffer{saved.at("buffer").at("name")};
  if (saved.contains("python_stack")) finding.program = ProgramPlace{saved_stack(saved, "python_stack")};
  if (saved.contains("held_by")) finding.holder = Holder{.path = saved.at("held_by")};
  return finding;
}

/// A name that only a later version knows counts as `other`.
template <typename Choice>
Choice saved_choice(const Json& name, const auto& names, Choice other) {
  const auto found = std::ranges::find(names, name.get<std::string>());
  return found != names.end() ? static_cast<Choice>(found - names.begin()) : other;
}

SavedHeap saved_heap(const std::string& id, const Json& result) {
  SavedHeap heap{id, result.at("params").at("pid"), {}, result.at("heap").at("resident_bytes")};
  for (const Json& row : result.at("heap").at("holders")) {
    const auto bytes = std::clamp<std::int64_t>(row.at("bytes"), 0, INT64_MAX / 1024);
    if (bytes == 0) continue;
    heap.holders.push_back({.holder = {saved_choice(row.at("held_as"), kHoldingNames, HoldingKind::plain),
                                       row.at("held_by"), row.at("container")},
                            .content = saved_choice(row.at("what"), kContentNames, Content::objects),
                            .role = saved_choice(row.at("role"), kRoleNames, Role::other),
                            .device = row.at("device"),
                            .amount = {bytes}});
  }
  return heap;
}

Peak saved_peak(const Json& saved) {
  Peak peak{.live_bytes = saved.at("live_bytes")};
  for (const Json& site : saved.at("sites")) {
    peak.sites.push_back({site.at("bytes"),
                          site.at("blocks"),
                          saved_choice(site.at("role"), kRoleNames, Role::other),
                          saved_stack(site, "python_stack"),
                          saved_stack(site, "stack"),
                          {site.value("dtype", ""), site.value("shape", std::vector<std::int64_t>())}});
    PeakSite& own = peak.sites.back();
    own.module = site.value("module", "");
    own.operator_name = site.value("operator", "");
    own.forward_stack = saved_stack(site, "forward_stack");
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
      const Json& schema = report.at("schema");
      if (schema.is_number() && schema > 1)
        throw UsageError("a newer memprobe wrote it, with the schema " + schema.dump());
      if (schema != 1)
        throw UsageError(
            fmt::format("its schema is {}, where memprobe writes the number 1", abbreviate(schema.dump(), 40)));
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
  if (result.contains("heap")) heaps_.push_back(saved_heap(id, result));
  for (const auto& [field, peaks] : {std::pair("peak", &peaks_), {"device_peak", &device_peaks_}}) {
    if (!result.contains(field)) continue;
    auto peak = std::make_shared<const Peak>(saved_peak(result.at(field)));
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
    const Finding earlier = as_owned_by_0_3_0(finding);
    for (const std::string& key :
         {key_of(result.id, earlier), key_of(result.id, as_named_by_0_2_0(earlier)),
          key_of(result.id, as_cut_by_0_2_0(earlier)), key_of_holder(finding), key_of_holder(earlier)})
      known = known != known_.end() ? known : known_.find(key);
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
