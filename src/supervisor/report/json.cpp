#include "supervisor/report/json.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "common/base/names.h"
#include "supervisor/report/peak/peak_lines.h"
#include "supervisor/report/tally.h"
#include "supervisor/verdict/holders/heap_rows.h"

namespace memprobe {
namespace {

constexpr int kSchemaVersion = 1;

Json json_of(const Stack& stack) {
  Json frames = Json::array();
  for (const Frame& frame : stack) {
    Json& entry = frames.emplace_back(Json{{"function", frame.function}, {"module", frame.module}});
    if (frame.file.empty()) continue;
    entry["file"] = frame.file;
    entry["line"] = frame.line;
    if (!frame.source.empty()) entry["source"] = frame.source;
    if (frame.cell != 0) entry["cell"] = frame.cell;
    if (frame.is_own) entry["own"] = true;
    if (frame.is_compiled) entry["compiled"] = true;
  }
  return frames;
}

void add_elements(const Elements& elements, Json& entry) {
  if (!elements.dtype.empty()) entry.update({{"dtype", elements.dtype}, {"shape", elements.shape}});
}

void add_place(const ProgramPlace& place, Json& entry) {
  entry["python_stack"] = json_of(place.python_stack);
  if (!place.python_allocated_at.empty()) entry["python_allocation_stack"] = json_of(place.python_allocated_at);
  if (!place.python_freed_at.empty()) entry["python_free_stack"] = json_of(place.python_freed_at);
  if (place.caller) entry["caller"] = json_of(Stack{*place.caller})[0];
  if (!place.tests.empty()) entry["test"] = place.tests[0];
  if (!place.tests.empty()) entry["tests"] = place.tests;
  if (!place.test_command.empty()) entry["test_command"] = place.test_command;
  if (!place.variable.empty()) entry["buffer"]["variable"] = place.variable;
  if (entry.contains("buffer")) add_elements(place.elements, entry["buffer"]);
  if (place.pid != 0) entry["pid"] = place.pid;
  if (!place.rank.empty()) entry["rank"] = place.rank;
}

double rounded_seconds(double seconds) { return std::round(seconds * 1e9) / 1e9; }

void add_growth(const std::optional<GrowthBasis>& basis, Json& entry) {
  if (!basis) return;
  entry["growth"] = {{"rule", kGrowthRuleNames.at(static_cast<std::size_t>(basis->rule))},
                     {"from_seconds", rounded_seconds(basis->from_seconds)},
                     {"to_seconds", rounded_seconds(basis->to_seconds)}};
}

/// What only the other formats need, so that `memprobe report` can make them from this one. Defaults are left out.
void add_display(const Json& fields, Json& entry) {
  for (const auto& [name, value] : fields.items()) {
    const bool is_no_text = value.is_string() && value.get_ref<const std::string&>().empty();
    if (!is_no_text && value != false && value != 0 && !value.empty()) entry["display"][name] = value;
  }
}

void add_holder_display(const Holder& holder, Json& entry) {
  add_display({{"container", holder.container},
               {"used_share", holder.kind == HoldingKind::view ? holder.used_share : 0},
               {"of_library_call", holder.is_of_library_call},
               {"by_pack_hook", holder.is_by_pack_hook}},
              entry);
}

void add_holder(const std::optional<Holder>& holder, Json& entry) {
  if (!holder) return;
  entry["held_by"] = holder->path;
  entry["held_as"] = kHoldingNames.at(static_cast<std::size_t>(holder->kind));
  if (holder->entries != 0) entry["held_entries"] = holder->entries;
  if (!holder->other_path.empty()) entry["also_held_by"] = holder->other_path;
  add_holder_display(*holder, entry);
}

Json json_of(const std::vector<Finding>& findings) {
  Json all = Json::array();
  for (const Finding& finding : findings) {
    Json& entry =
        all.emplace_back(Json{{"kind", name_of(finding.kind)}, {"message", finding.message}, {"count", finding.count}});
    if (const auto& buffer = finding.buffer) {
      entry["buffer"]["name"] = buffer->name;
      if (buffer->size_bytes) entry["buffer"]["size_bytes"] = *buffer->size_bytes;
      if (buffer->offset_bytes) entry["buffer"]["offset_bytes"] = *buffer->offset_bytes;
    }
    if (finding.step >= 0) entry["step"] = finding.step;
    if (!finding.operator_name.empty()) entry["operator"] = finding.operator_name;
    entry["stack"] = json_of(finding.stack);
    if (!finding.allocated_at.empty()) entry["allocation_stack"] = json_of(finding.allocated_at);
    if (!finding.freed_at.empty()) entry["free_stack"] = json_of(finding.freed_at);
    if (finding.program) add_place(*finding.program, entry);
    add_holder(finding.holder, entry);
    add_growth(finding.growth, entry);
    if (!finding.reproduce.empty()) entry["reproduce"] = finding.reproduce;
    add_display({{"advice", finding.advice}}, entry);
  }
  return all;
}

Json json_of(const RoleBytes& roles) {
  Json entry;
  for (std::size_t role = 0; role < kRoleNames.size(); ++role) entry[kRoleNames.at(role)] = roles.at(role);
  return entry;
}

Json json_of_moment(const Peak& peak) {
  Json entry{{"live_bytes", peak.live_bytes},
             {"seconds", rounded_seconds(peak.seconds)},
             {"pid", peak.processes.at(0).pid},
             {"python_stack", json_of(peak.python_stack)}};
  entry["phase"] = kPhaseNames.at(static_cast<std::size_t>(peak.phase));
  if (peak.step != 0) entry["step"] = peak.step;
  entry["roles"] = json_of(peak.roles);
  add_display({{"process", peak.processes[0].name}, {"device", peak.gpu.value_or("")}}, entry);
  entry["modules"] = Json::array();
  for (const PeakModule& one : peak.modules)
    entry["modules"].push_back(
        {{"name", one.name}, {"class", one.class_name}, {"bytes", one.roles.total()}, {"roles", json_of(one.roles)}});
  entry["sites"] = Json::array();
  for (const PeakSite& site : peak.sites) {
    Json& own = entry["sites"].emplace_back(Json{{"bytes", site.bytes},
                                                 {"blocks", site.blocks},
                                                 {"role", kRoleNames.at(static_cast<std::size_t>(site.role))},
                                                 {"python_stack", json_of(site.python_stack)},
                                                 {"stack", json_of(site.stack)}});
    add_elements(site.elements, own);
    if (!site.python_stack.empty() || site.phase != Phase::other)
      own["phase"] = kPhaseNames.at(static_cast<std::size_t>(site.phase));
    if (!site.module.empty()) own["module"] = site.module;
    if (!site.operator_name.empty()) own["operator"] = site.operator_name;
    if (!site.forward_stack.empty()) own["forward_stack"] = json_of(site.forward_stack);
    if (site.is_sampled) own["sampled"] = true;
    add_holder(site.holder, own);
    if (site.change_bytes) own["change_bytes"] = *site.change_bytes;
  }
  return entry;
}

void add_account(const ResidentAccount& account, Json& entry) {
  entry.update({{"resident_bytes", account.resident_bytes},
                {"file_bytes", account.file_bytes},
                {"static_bytes", account.static_bytes},
                {"allocator_bytes", account.allocator_bytes},
                {"untouched_bytes", account.untouched_bytes},
                {"unexplained_bytes", account.unexplained_bytes},
                {"mapped_files", Json::array()}});
  for (const MappedFile& one : account.mapped_files) {
    entry["mapped_files"].push_back({{"file", one.file},
                                     {"bytes", one.bytes},
                                     {"resident_bytes", one.resident_bytes},
                                     {"role", kRoleNames.at(static_cast<std::size_t>(one.role))}});
  }
}

Json json_of(const std::vector<HeapHolder>& holders) {
  Json all = Json::array();
  for (const HeapHolder& row : holders) {
    const HeldAmount& amount = row.amount;
    Json& entry = all.emplace_back(Json{{"held_by", row.holder.path},
                                        {"held_as", kHoldingNames.at(static_cast<std::size_t>(row.holder.kind))},
                                        {"bytes", amount.bytes},
                                        {"device", row.device},
                                        {"what", kContentNames.at(static_cast<std::size_t>(row.content))},
                                        {"entries", row.holder.entries != 0 ? row.holder.entries : amount.count},
                                        {"role", kRoleNames.at(static_cast<std::size_t>(row.role))},
                                        {"container", row.holder.container}});
    for (const auto& [name, number] : {std::pair("blocks", amount.count),
                                       {"max_entries", static_cast<std::int64_t>(row.most_entries)},
                                       {"mapped_bytes", amount.mapped_bytes},
                                       {"absent_bytes", amount.absent_bytes},
                                       {"shared_bytes", amount.shared_bytes}}) {
      if (number > 0) entry[name] = number;
    }
    if (row.change_bytes) entry["change_bytes"] = *row.change_bytes;
    if (!advice_for(row).empty()) entry["advice"] = advice_for(row);
    add_holder_display(row.holder, entry);
    add_display({{"sort", kHolderSortNames.at(static_cast<std::size_t>(row.sort))}, {"entries", row.holder.entries}},
                entry);
  }
  return all;
}

Json json_of(const Heap& heap) {
  Json entry{{"live_bytes", heap.live_bytes()}};
  add_account(heap.account, entry);
  entry["devices"]["cpu"] = 0;
  for (const HeapHolder& row : heap.holders)
    entry["devices"][row.device] = entry["devices"].value(row.device, std::int64_t{0}) + row.amount.bytes;
  entry["holders"] = json_of(heap.holders);
  return entry;
}

Json json_of(const Peak& peak) {
  Json entry = json_of_moment(peak);
  if (peak.gpu) entry.update({{"device", *peak.gpu}, {"reserved_bytes", peak.reserved_bytes}});
  if (!peak.gpu) {
    add_account(peak.account, entry);
    entry["limit_bytes"] = peak.limit_bytes;
  }
  if (const std::optional<ResidentPeak>& other = peak.resident_peak) {
    add_account(other->account, entry["resident_peak"] = {{"live_bytes", other->live_bytes},
                                                          {"seconds", rounded_seconds(other->seconds)},
                                                          {"python_stack", json_of(other->python_stack)}});
  }
  entry["savings"] = Json::array();
  for (const Saving& saving : peak.savings) {
    add_holder(saving.holder,
               entry["savings"].emplace_back(Json{{"kind", kSavingNames.at(static_cast<std::size_t>(saving.kind))},
                                                  {"bytes", saving.bytes},
                                                  {"message", advice_of(saving)},
                                                  {"python_stack", json_of(saving.python_stack)}}));
  }
  entry["tradeoffs"] = Json::array();
  for (const Tradeoff& one : peak.tradeoffs)
    entry["tradeoffs"].push_back({{"kind", kTradeoffNames.at(static_cast<std::size_t>(one.kind))},
                                  {"bytes", one.bytes},
                                  {"message", advice_of(one)}});
  if (peak.held_at_end) entry["held_at_end"] = json_of(*peak.held_at_end);
  if (peak.budget_bytes) entry["budget_bytes"] = *peak.budget_bytes;
  if (peak.baseline_bytes) entry["baseline_live_bytes"] = *peak.baseline_bytes;
  for (const ProcessPeak& process : peak.processes) {
    Json& own = entry["processes"].emplace_back(
        Json{{"pid", process.pid}, {"live_bytes", process.live_bytes}, {"resident_bytes", process.resident_bytes}});
    if (!process.rank.empty()) own["rank"] = process.rank;
    Words curve;
    for (const TimePoint& point : process.curve)
      curve.push_back(fmt::format("{} {} {} {}", point.seconds, point.step,
                                  kPhaseNames.at(static_cast<std::size_t>(point.phase)), fmt::join(point.bytes, " ")));
    add_display({{"name", process.name}, {"curve", curve}}, own);
  }
  return entry;
}

Json json_of(const Result& result) {
  Json entry{{"id", result.id}, {"probe", result.probe}, {"device", result.device}, {"status", name_of(result.status)}};
  if (result.simulated) entry["simulated"] = true;
  if (result.obstacle) entry["obstacle"] = name_of(*result.obstacle);
  if (!result.reason.empty()) entry["reason"] = result.reason;
  if (!result.torch.empty()) entry["torch"] = result.torch;
  if (!result.malloc.empty()) entry["malloc"] = result.malloc;
  if (result.input_class) entry["input_class"] = name_of(*result.input_class);
  entry["params"] = result.params;
  entry["metrics"] = result.metrics;
  for (const MemoryPoint& point : result.curves.process) {
    entry["memory_curve"].push_back({{"seconds", rounded_seconds(point.seconds)},
                                     {"live_bytes", point.live_bytes},
                                     {"resident_bytes", point.resident_bytes}});
  }
  add_growth(result.unclear_growth, entry);
  if (!result.curves.process.empty()) entry["memory_curve_pid"] = result.curves.pid;
  for (const JobPoint& point : result.curves.job) {
    entry["job_curve"].push_back({{"seconds", rounded_seconds(point.seconds)},
                                  {"bytes", point.bytes},
                                  {"shared_bytes", point.shared_bytes},
                                  {"descriptors", point.descriptors},
                                  {"resident_bytes", point.resident_bytes}});
  }
  if (result.peak) entry["peak"] = json_of(*result.peak);
  if (!result.device_peaks.empty()) entry["device_peak"] = json_of(result.device_peaks[0]);
  for (std::size_t i = 1; i < result.device_peaks.size(); ++i)
    entry["other_device_peaks"].push_back(json_of(result.device_peaks[i]));
  if (result.at_refusal) entry["at_refusal"] = json_of_moment(*result.at_refusal);
  if (result.heap) entry["heap"] = json_of(*result.heap);
  entry["detectors"] = result.detectors;
  if (!result.cpu_fallbacks.empty()) entry["cpu_fallbacks"] = result.cpu_fallbacks;
  entry["findings"] = json_of(result.findings);
  entry["expected_findings"] = json_of(result.expected_findings);
  entry["notes"] = result.notes;
  entry["reproduce"] = result.reproduce;
  if (result.cases) entry["display"]["cases"] = *result.cases;
  add_display({{"title", result.title},
               {"summary", result.summary},
               {"detectors", result.detector_summary},
               {"strict", result.strict},
               {"planted", result.planted},
               {"torch_position", result.torch_position},
               {"counted_device", result.counted_device},
               {"process", result.curves.process_name},
               {"processes", result.curves.processes},
               {"job_processes", result.curves.job_processes}},
              entry);
  return entry;
}

Json json_of(const Platform& platform) {
  Json entry{{"host", platform.host},     {"arch", platform.arch},
             {"kernel", platform.kernel}, {"libc", platform.libc},
             {"malloc", platform.malloc}, {"page_bytes", platform.page_bytes},
             {"cpu", platform.cpu},       {"torch", platform.torches.empty() ? Json() : Json(platform.torches[0])},
             {"gpus", Json::array()}};
  for (const GpuInfo& gpu : platform.gpus) {
    entry["gpus"].push_back({{"index", gpu.index},
                             {"name", gpu.name},
                             {"uuid", gpu.uuid},
                             {"memory_bytes", gpu.memory_bytes},
                             {"driver", gpu.driver},
                             {"driver_cuda", gpu.driver_cuda},
                             {"runtime", platform.cuda_runtime.empty() ? Json() : Json(platform.cuda_runtime)}});
  }
  if (platform.torches.size() > 1) entry["torches"] = platform.torches;
  if (!platform.devices.empty()) entry["devices"] = platform.devices;
  for (const auto& [name, limit] : platform.limits) entry["limits"][name] = limit ? Json(*limit) : Json();
  if (!platform.rank.empty()) entry["rank"] = platform.rank;
  if (!platform.preload.empty()) entry["ld_preload"] = platform.preload;
  return entry;
}

}  // namespace

std::string format_json_line(const Report& report, const Result& result) {
  Json line{{"schema", kSchemaVersion},
            {"host", report.platform.host},
            {"started", report.started},
            {"version", report.version}};
  if (report.partial) line["partial"] = true;
  line.update(json_of(result));
  line["platform"] = json_of(report.platform);
  return line.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string format_json_lines(const Report& report) {
  std::string lines;
  for (const Result& result : report.results) lines += format_json_line(report, result);
  return lines;
}

std::string format_json(const Report& report) {
  const Tally tally(report);
  Json root{{"schema", kSchemaVersion},
            {"version", report.version},
            {"started", report.started},
            {"duration_seconds", report.duration_seconds},
            {"platform", json_of(report.platform)},
            {"status", name_of(tally.status())}};
  if (report.partial) root["partial"] = true;
  for (std::size_t i = 0; i < status_names().size(); ++i)
    root["counts"][status_names()[i]] = tally.count(static_cast<Status>(i));
  root["cases"] = tally.cases();
  // The results are written one at a time: as a tree, all of a large sweep would take several times the text.
  const auto dump = [](const Json& json) { return json.dump(2, ' ', false, Json::error_handler_t::replace); };
  std::string text = dump(root);
  text.replace(text.size() - 2, 2, ",\n  \"results\": [");
  for (const Result& result : report.results) {
    if (&result != &report.results.front()) text += ',';
    text += replaced("\n" + dump(json_of(result)), "\n", "\n    ");
  }
  return std::move(text += report.results.empty() ? "]\n}\n" : "\n  ]\n}\n");
}

}  // namespace memprobe
