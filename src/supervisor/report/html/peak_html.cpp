#include "supervisor/report/html/peak_html.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "common/base/numbers.h"
#include "supervisor/report/html/flame_graph.h"
#include "supervisor/report/html/plot.h"
#include "supervisor/report/peak/call_paths.h"
#include "supervisor/report/peak/peak_lines.h"
#include "supervisor/report/peak/resident_lines.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

constexpr std::size_t kMostTableRowsOfPeak = 40;

/// Stacked from the foot in this order, so that what changes most lies on top.
constexpr std::array kStackedRoles{Role::other,     Role::parameters,  Role::optimizer,
                                   Role::gradients, Role::activations, Role::tensors};

const char* name_of_role(Role role) { return kRoleNames.at(static_cast<std::size_t>(role)); }

PlotPoints stacked_points(const std::vector<TimePoint>& curve, std::size_t layers = kStackedRoles.size()) {
  PlotPoints points;
  for (const TimePoint& point : curve) {
    std::int64_t bytes = 0;
    for (std::size_t layer = 0; layer < layers; ++layer) bytes += point.bytes.of(kStackedRoles.at(layer));
    if (!points.empty()) points.emplace_back(point.seconds, points.back().second);  // a level holds until the next
    points.emplace_back(point.seconds, std::max<std::int64_t>(bytes, 0));
  }
  return points;
}

/// Each point stands for the time since the one before, in which its block was being worked towards.
void add_phases(Plot& plot, const std::vector<TimePoint>& curve, bool has_steps) {
  for (std::size_t i = 1, start = 0; i < curve.size(); ++i) {
    const TimePoint& point = curve[i];
    if (i + 1 == curve.size() || curve[i + 1].phase != point.phase) {
      const double from = curve[std::exchange(start, i)].seconds;
      if (point.phase != Phase::other)
        plot.add_stretch(kPhaseNames.at(static_cast<std::size_t>(point.phase)), from, point.seconds);
    }
    if (has_steps && point.step != curve[i - 1].step)
      plot.add_divider(fmt::format("step {}", point.step), curve[i - 1].seconds);
  }
}

void add_roles_over_time(pugi::xml_node body, const Result& result, const Peak& peak) {
  const std::vector<TimePoint>& curve = peak.processes.at(0).curve;
  if (curve.empty()) return;
  PlotPoints extent = stacked_points(curve);
  extent.insert(extent.end(), {{0, 0}, {peak.seconds, peak.live_bytes}});
  // A limit that is far away would flatten the rest.
  std::map<std::string, std::int64_t> levels{{"limit", peak.limit_bytes}, {"budget", peak.budget_bytes.value_or(0)}};
  std::erase_if(levels, [&](const auto& level) { return level.second == 0 || level.second > 3 * peak.live_bytes; });
  for (const auto& [name, bytes] : levels) extent.emplace_back(0, bytes);
  PlotPoints resident;
  for (const JobPoint& point : result.curves.job) {
    if (!peak.gpu && point.resident_bytes != 0)
      extent.push_back(resident.emplace_back(point.seconds, point.resident_bytes));
  }
  Plot plot(body, "Live memory of " + peak.processes[0].name + ", by role", extent);
  for (std::size_t layers = kStackedRoles.size(); layers > 0; --layers) {
    const char* name = name_of_role(kStackedRoles.at(layers - 1));
    plot.add_area(name, name, stacked_points(curve, layers));
  }
  if (!resident.empty()) plot.add_line("resident", "whole", resident);
  add_phases(plot, curve, std::ranges::count(curve, Phase::backward, &TimePoint::phase) != 0);
  for (const auto& [name, bytes] : levels) plot.add_level(name + " " + roughly_size(bytes), bytes);
  plot.add_mark("peak " + roughly_size(peak.live_bytes), peak.seconds, peak.live_bytes);
  if (!levels.contains("limit"))
    add_element(body, "p", "The job could have " + roughly_size(peak.limit_bytes) + ".", "faint");
}

void add_processes_over_time(pugi::xml_node body, const Peak& peak) {
  if (peak.processes.size() < 2) return;
  PlotPoints extent{{0, 0}};
  for (const ProcessPeak& process : peak.processes)
    std::ranges::copy(stacked_points(process.curve), std::back_inserter(extent));
  Plot plot(body, "Live memory of each process, with what it inherited", extent);
  for (std::size_t i = 0; i < peak.processes.size(); ++i) {
    const ProcessPeak& process = peak.processes[i];
    plot.add_line(replaced(process.name, "forked process", "fork"), kRoleNames.at(i % kRoleNames.size()),
                  stacked_points(process.curve));
  }
}

void add_flame_graphs(pugi::xml_node body, const Peak& peak) {
  FlameGraph by_module;
  RoleBytes rest = peak.roles;
  for (const PeakModule& module : peak.modules) {
    for (std::size_t role = 0; role < rest.size(); ++role) {
      by_module.add(module_path_of(module), static_cast<Role>(role), module.roles[role]);
      rest[role] -= module.roles[role];
    }
  }
  for (std::size_t role = 0; role < rest.size(); ++role)
    by_module.add({{"outside any module"}}, static_cast<Role>(role), rest[role]);
  if (!peak.modules.empty()) by_module.draw(body, "The peak by module");
  FlameGraph by_line;
  for (const PeakSite& site : peak.sites)
    by_line.add(call_path_of(is_of_import(site) ? PeakSite() : site), site.role, site.bytes);
  by_line.draw(body, "The peak by line, outermost first");
}

void add_site_table(pugi::xml_node body, const Peak& peak, const std::string& heading) {
  add_element(body, "h2", heading);
  pugi::xml_node table = body.append_child("table");
  std::vector<PeakRow> rows = peak_rows(peak);
  rows.resize(std::min(rows.size(), kMostTableRowsOfPeak));
  for (const PeakRow& row : rows) {
    const pugi::xml_node line = table.append_child("tr");
    if (peak.baseline_bytes) add_element(line, "th", signed_size(row.change_bytes));
    add_element(line, "th", row.bytes == 0 ? "gone" : roughly_size(row.bytes));
    add_element(line, "th", name_of_role(row.largest->role), "faint");
    const pugi::xml_node cell = add_element(line, "td");
    const Words lines = row.lines();
    for (const std::string& text : lines) add_element(cell, "p", text, &text == lines.data() ? "" : "faint");
  }
}

}  // namespace

void add_peak_sections(pugi::xml_node body, const Result& result, const Peak& peak) {
  add_element(add_element(body, "p"), "strong", describe_peak(peak));
  for (const std::string& line : describe_advice(peak)) add_element(body, "p", line);
  for (const std::string& line : peak.gpu ? Words() : describe_job(result)) add_element(body, "p", line);
  for (const std::string& line : describe_beyond_live(peak)) add_element(body, "p", line);
  add_roles_over_time(body, result, peak);
  add_processes_over_time(body, peak);
  add_flame_graphs(body, peak);
  add_site_table(body, peak, peak.baseline_bytes ? "Changes against the baseline" : "What was live at the peak");
  if (result.at_refusal && result.at_refusal->gpu == peak.gpu)
    add_site_table(body, *result.at_refusal, describe_peak(*result.at_refusal, "At the refusal,"));
}

}  // namespace memprobe
