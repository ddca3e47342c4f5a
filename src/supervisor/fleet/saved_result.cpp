#include "supervisor/fleet/saved_result.h"

#include <sstream>

#include "common/base/errors.h"
#include "common/base/names.h"
#include "supervisor/fleet/old_releases.h"

namespace memprobe {
namespace {

/// More than any machine has, and little enough for sums and percentages.
constexpr std::int64_t kMostSavedBytes = std::int64_t{1} << 52U;

std::int64_t bytes_at(const Json& saved, const char* field) {
  return std::clamp(saved.value(field, std::int64_t{0}), -kMostSavedBytes, kMostSavedBytes);
}

std::optional<std::int64_t> bytes_if_any(const Json& saved, const char* field) {
  return saved.contains(field) ? std::optional(bytes_at(saved, field)) : std::nullopt;
}

Json display_of(const Json& saved) { return saved.value("display", Json::object()); }

/// A name that only a later version knows counts as `other`.
template <typename Choice>
Choice choice_named(const std::string& name, const auto& names, Choice other) {
  const auto found = std::ranges::find(names, name);
  return found != names.end() ? static_cast<Choice>(found - names.begin()) : other;
}

template <typename Choice>
Choice saved_choice(const Json& saved, const char* field, const auto& names, Choice other) {
  return choice_named(saved.value(field, ""), names, other);
}

template <typename Read>
auto saved_list(const Json& saved, const char* field, Read read) {
  std::vector<decltype(read(saved))> all;
  if (!saved.contains(field)) return all;
  for (const Json& entry : saved.at(field).get_ref<const Json::array_t&>()) all.push_back(read(entry));
  return all;
}

Frame saved_frame(const Json& frame) {
  return {frame.at("function"),    frame.at("module"),        frame.value("file", ""),
          frame.value("line", 0),  frame.value("source", ""), "",
          frame.value("cell", 0U), frame.value("own", false), frame.value("compiled", false)};
}

Stack saved_stack(const Json& saved, const char* field) { return saved_list(saved, field, saved_frame); }

Elements saved_elements(const Json& saved) {
  return {saved.value("dtype", ""), saved.value("shape", std::vector<std::int64_t>())};
}

std::optional<Holder> saved_holder(const Json& saved) {
  if (!saved.contains("held_by")) return std::nullopt;
  const Json display = display_of(saved);
  return Holder{saved_choice(saved, "held_as", kHoldingNames, HoldingKind::plain),
                saved.at("held_by"),
                saved.value("container", display.value("container", "")),
                saved.value("held_entries", display.value("entries", 0U)),
                display.value("used_share", 1.0),
                saved.value("also_held_by", ""),
                display.value("of_library_call", false),
                display.value("by_pack_hook", false)};
}

std::optional<GrowthBasis> saved_growth(const Json& saved) {
  if (!saved.contains("growth")) return std::nullopt;
  const Json& growth = saved.at("growth");
  return GrowthBasis{saved_choice(growth, "rule", kGrowthRuleNames, GrowthRule::steady_rise), growth.at("from_seconds"),
                     growth.at("to_seconds")};
}

ProgramPlace saved_place(const Json& saved) {
  const Json buffer = saved.value("buffer", Json::object());
  return {saved_stack(saved, "python_stack"),
          saved_stack(saved, "python_allocation_stack"),
          saved_stack(saved, "python_free_stack"),
          saved.value("pid", 0),
          saved.value("rank", ""),
          saved.value("tests", saved.contains("test") ? Words{saved.at("test").get<std::string>()} : Words()),
          saved.contains("caller") ? std::optional(saved_frame(saved.at("caller"))) : std::nullopt,
          saved.value("test_command", ""),
          buffer.value("variable", ""),
          saved_elements(buffer)};
}

RoleBytes saved_roles(const Json& saved) {
  RoleBytes roles{};
  const Json named = saved.value("roles", Json::object());
  for (std::size_t role = 0; role < roles.size(); ++role) roles.at(role) = bytes_at(named, kRoleNames.at(role));
  return roles;
}

PeakSite saved_site(const Json& site) {
  return {bytes_at(site, "bytes"),
          bytes_at(site, "blocks"),
          saved_choice(site, "role", kRoleNames, Role::other),
          saved_stack(site, "python_stack"),
          saved_stack(site, "stack"),
          saved_elements(site),
          bytes_if_any(site, "change_bytes"),
          saved_holder(site),
          site.value("sampled", false),
          saved_choice(site, "phase", kPhaseNames, Phase::other),
          site.value("module", ""),
          site.value("operator", ""),
          saved_stack(site, "forward_stack")};
}

ResidentAccount saved_account(const Json& saved) {
  const auto saved_file = [](const Json& one) {
    return MappedFile{one.at("file"), saved_choice(one, "role", kRoleNames, Role::tensors), bytes_at(one, "bytes"),
                      bytes_at(one, "resident_bytes")};
  };
  return {bytes_at(saved, "resident_bytes"),
          bytes_at(saved, "file_bytes"),
          bytes_at(saved, "static_bytes"),
          bytes_at(saved, "allocator_bytes"),
          bytes_at(saved, "untouched_bytes"),
          bytes_at(saved, "unexplained_bytes"),
          saved_list(saved, "mapped_files", saved_file)};
}

HeapHolder saved_row(const Json& row) {
  return {.holder = saved_holder(row).value_or(Holder()),
          .sort = saved_choice(display_of(row), "sort", kHolderSortNames, HolderSort::users),
          .content = saved_choice(row, "what", kContentNames, Content::objects),
          .role = saved_choice(row, "role", kRoleNames, Role::other),
          .device = row.at("device"),
          .amount = {bytes_at(row, "bytes"), bytes_at(row, "blocks"), 0, bytes_at(row, "mapped_bytes"),
                     bytes_at(row, "absent_bytes"), bytes_at(row, "shared_bytes")},
          .most_entries = row.value("max_entries", std::uint64_t{0}),
          .change_bytes = bytes_if_any(row, "change_bytes")};
}

TimePoint saved_time_point(const Json& saved) {
  TimePoint point;
  std::string phase;
  std::istringstream words(saved.get<std::string>());
  words >> point.seconds >> point.step >> phase;
  for (std::int64_t& bytes : point.bytes) words >> bytes;
  if (!words) throw UsageError(saved.dump() + " is no point of a curve");
  point.phase = choice_named(phase, kPhaseNames, Phase::other);
  return point;
}

ProcessPeak saved_process(const Json& saved) {
  const Json display = display_of(saved);
  return {saved.at("pid"),
          saved.value("rank", ""),
          display.value("name", display.value("process", "process " + saved.at("pid").dump())),
          bytes_at(saved, "live_bytes"),
          bytes_at(saved, "resident_bytes"),
          saved_list(display, "curve", saved_time_point)};
}

MemoryCurves saved_curves(const Json& saved) {
  const auto of_process = [](const Json& one) {
    return MemoryPoint{one.at("seconds"), bytes_at(one, "live_bytes"), bytes_at(one, "resident_bytes")};
  };
  const auto of_job = [](const Json& one) {
    return JobPoint{one.at("seconds"), bytes_at(one, "bytes"), bytes_at(one, "shared_bytes"),
                    bytes_at(one, "descriptors"), bytes_at(one, "resident_bytes")};
  };
  const Json display = display_of(saved);
  const int pid = saved.value("memory_curve_pid", 0);
  return {saved_list(saved, "memory_curve", of_process),
          pid,
          display.value("process", pid != 0 ? "process " + std::to_string(pid) : ""),
          saved_list(saved, "job_curve", of_job),
          display.value("processes", std::uint64_t{0}),
          display.value("job_processes", std::uint64_t{0})};
}

}  // namespace

Finding saved_finding(const Json& saved) {
  Finding finding{.kind = parse_finding_kind(saved.at("kind").get<std::string>()),
                  .message = saved.value("message", ""),
                  .stack = saved_stack(saved, "stack"),
                  .allocated_at = saved_stack(saved, "allocation_stack"),
                  .freed_at = saved_stack(saved, "free_stack"),
                  .step = saved.value("step", -1),
                  .operator_name = saved.value("operator", ""),
                  .advice = display_of(saved).value("advice", ""),
                  .count = saved.value("count", std::uint64_t{1}),
                  .holder = saved_holder(saved),
                  .growth = saved_growth(saved),
                  .reproduce = saved.value("reproduce", "")};
  if (saved.contains("buffer")) {
    const Json& buffer = saved.at("buffer");
    finding.buffer = Buffer{buffer.at("name")};
    if (buffer.contains("size_bytes")) finding.buffer->size_bytes = buffer.at("size_bytes").get<std::uint64_t>();
    if (buffer.contains("offset_bytes")) finding.buffer->offset_bytes = buffer.at("offset_bytes").get<std::int64_t>();
  }
  if (saved.contains("python_stack")) finding.program = saved_place(saved);
  return finding;
}

Peak saved_peak(const Json& saved) {
  const auto saving = [](const Json& one) {
    return Saving{.kind = saved_choice(one, "kind", kSavingNames, SavingKind::idle),
                  .bytes = bytes_at(one, "bytes"),
                  .python_stack = saved_stack(one, "python_stack"),
                  .holder = saved_holder(one),
                  .saved_advice = one.at("message")};
  };
  const auto tradeoff = [](const Json& one) {
    return Tradeoff{.kind = saved_choice(one, "kind", kTradeoffNames, TradeoffKind::allocator),
                    .bytes = bytes_at(one, "bytes"),
                    .saved_advice = one.at("message")};
  };
  const auto layer = [](const Json& one) { return PeakModule{one.at("name"), one.at("class"), saved_roles(one)}; };
  Peak peak{.live_bytes = bytes_at(saved, "live_bytes"),
            .seconds = saved.value("seconds", 0.0),
            .python_stack = saved_stack(saved, "python_stack"),
            .roles = saved_roles(saved),
            .sites = saved_list(saved, "sites", saved_site),
            .savings = saved_list(saved, "savings", saving),
            .processes = saved_list(saved, "processes", saved_process),
            .account = saved_account(saved),
            .limit_bytes = saved.value("limit_bytes", std::int64_t{0}),
            .reserved_bytes = bytes_at(saved, "reserved_bytes"),
            .budget_bytes = bytes_if_any(saved, "budget_bytes"),
            .baseline_bytes = bytes_if_any(saved, "baseline_live_bytes"),
            .phase = saved_choice(saved, "phase", kPhaseNames, Phase::other),
            .step = saved.value("step", 0U),
            .modules = saved_list(saved, "modules", layer),
            .tradeoffs = saved_list(saved, "tradeoffs", tradeoff)};
  if (!saved.contains("live_bytes")) throw UsageError("a peak lacks live_bytes");
  if (peak.processes.empty()) peak.processes = {saved_process(saved)};  // a moment names only its own
  if (const std::string device = saved.value("device", display_of(saved).value("device", "")); !device.empty())
    peak.gpu = device;
  if (saved.contains("held_at_end")) peak.held_at_end = saved_list(saved, "held_at_end", saved_row);
  if (saved.contains("resident_peak")) {
    const Json& other = saved.at("resident_peak");
    peak.resident_peak = {other.at("seconds"), bytes_at(other, "live_bytes"), saved_stack(other, "python_stack"),
                          saved_account(other)};
  }
  return peak;
}

Heap saved_heap(const Json& saved) { return {saved_account(saved), saved_list(saved, "holders", saved_row)}; }

Result saved_result(const Json& saved) {
  const Json display = display_of(saved);
  Result result{.id = saved.at("id"),
                .probe = saved.at("probe"),
                .device = saved.at("device"),
                .title = display.contains("title") ? display.at("title").get<std::string>() : title_before_0_4_0(saved),
                .status = static_cast<Status>(parse_choice(saved.at("status").get<std::string>(), status_names())),
                .reason = saved.value("reason", ""),
                .strict = display.value("strict", false),
                .planted = display.value("planted", saved.at("probe") == "selftest"),
                .simulated = saved.value("simulated", false),
                .torch = saved.value("torch", ""),
                .malloc = saved.value("malloc", ""),
                .torch_position = std::min(display.value("torch_position", 0U), 1000U),
                .params = saved.at("params"),
                .metrics = saved.at("metrics"),
                .summary = display.value("summary", ""),
                .curves = saved_curves(saved),
                .unclear_growth = saved_growth(saved),
                .detectors = saved.value("detectors", Words()),
                .detector_summary = display.value("detectors", ""),
                .cpu_fallbacks = saved.value("cpu_fallbacks", Words()),
                .findings = saved_list(saved, "findings", saved_finding),
                .expected_findings = saved_list(saved, "expected_findings", saved_finding),
                .notes = saved.value("notes", Words()),
                .reproduce = saved.value("reproduce", ""),
                .counted_device = display.value("counted_device", "")};
  if (!result.params.is_object() || !result.metrics.is_object())
    throw UsageError("its params or metrics are no object");
  if (result.status == Status::fail && result.findings.empty()) throw UsageError("it has failed, but has no finding");
  if (saved.contains("obstacle")) result.obstacle = saved_choice(saved, "obstacle", obstacle_names(), Obstacle::failed);
  if (saved.contains("input_class"))
    result.input_class = saved_choice(saved, "input_class", input_class_names(), InputClass::arbitrary);
  if (display.contains("cases")) result.cases = display.at("cases").get<std::uint64_t>();
  if (saved.contains("peak")) result.peak = saved_peak(saved.at("peak"));
  result.device_peaks = saved_list(saved, "other_device_peaks", saved_peak);
  if (saved.contains("device_peak"))
    result.device_peaks.insert(result.device_peaks.begin(), saved_peak(saved.at("device_peak")));
  for (Peak& peak : result.device_peaks) peak.gpu = peak.gpu.value_or("cuda");
  if (saved.contains("at_refusal")) result.at_refusal = saved_peak(saved.at("at_refusal"));
  if (saved.contains("heap")) result.heap = saved_heap(saved.at("heap"));
  return result;
}

Platform saved_platform(const Json& saved) {
  const auto text = [](const Json& object, const char* field) {
    return object.contains(field) && !object.at(field).is_null() ? object.at(field).get<std::string>() : "";
  };
  Platform platform{saved.at("host"),
                    text(saved, "rank"),
                    text(saved, "arch"),
                    text(saved, "kernel"),
                    text(saved, "libc"),
                    text(saved, "malloc"),
                    text(saved, "ld_preload"),
                    saved.value("page_bytes", std::uint64_t{0}),
                    text(saved, "cpu"),
                    saved.value("torches", text(saved, "torch").empty() ? Words() : Words{text(saved, "torch")})};
  platform.gpus = saved_list(saved, "gpus", [&](const Json& gpu) {
    platform.cuda_runtime = text(gpu, "runtime");
    return GpuInfo{gpu.at("index"),        text(gpu, "name"),   text(gpu, "uuid"),
                   gpu.at("memory_bytes"), text(gpu, "driver"), text(gpu, "driver_cuda")};
  });
  platform.devices = saved.value("devices", platform.devices);
  const Json limits = saved.value("limits", Json::object());
  for (const auto& [name, limit] : limits.items())
    platform.limits[name] = limit.is_null() ? std::nullopt : std::optional(limit.get<std::uint64_t>());
  return platform;
}

}  // namespace memprobe
