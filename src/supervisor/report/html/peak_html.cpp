#include "supervisor/report/html/peak_html.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "common/base/numbers.h"
#include "supervisor/report/html/plot.h"
#include "supervisor/report/peak_lines.h"
#include "supervisor/report/resident_lines.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

constexpr double kFlameRowHeight = 18;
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

void add_roles_over_time(pugi::xml_node body, const Peak& peak) {
  const std::vector<TimePoint>& curve = peak.processes.at(0).curve;
  if (curve.empty()) return;
  PlotPoints extent = stacked_points(curve);
  extent.insert(extent.end(), {{0, 0}, {peak.seconds, peak.live_bytes}});
  // A limit that is far away would flatten the rest.
  std::map<std::string, std::int64_t> levels{{"limit", peak.limit_bytes}, {"budget", peak.budget_bytes.value_or(0)}};
  std::erase_if(levels, [&](const auto& level) { return level.second == 0 || level.second > 3 * peak.live_bytes; });
  for (const auto& [name, bytes] : levels) extent.emplace_back(0, bytes);
  Plot plot(body, "Live memory of " + peak.processes[0].name + ", by role", extent);
  for (std::size_t layers = kStackedRoles.size(); layers > 0; --layers) {
    const char* name = name_of_role(kStackedRoles.at(layers - 1));
    plot.add_area(name, name, stacked_points(curve, layers));
  }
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

struct Flame {
  std::int64_t bytes = 0;
  RoleBytes roles{};
  std::string source;
  std::map<std::string, Flame> inner;

  [[nodiscard]] int depth() const {
    int deepest = 0;
    for (const auto& [name, one] : inner) deepest = std::max(deepest, one.depth());
    return deepest + 1;
  }
};

/// Outermost first. A library's frames between the user's and the innermost would be most of the picture.
Flame flame_of(const Peak& peak) {
  Flame root;
  for (const PeakSite& site : peak.sites) {
    std::vector<std::pair<std::string, std::string>> path;
    for (auto frame = site.python_stack.rbegin(); frame != site.python_stack.rend(); ++frame) {
      if (is_users_python_frame(*frame) || frame + 1 == site.python_stack.rend())
        path.emplace_back(line_of(*frame, std::filesystem::path(frame->file).filename().string()), trim(frame->source));
    }
    if (path.empty()) path.emplace_back(PeakRow{.largest = &site}.users_place(), "");
    path.emplace_back(name_of_role(site.role), "");
    Flame* flame = &root;
    for (const auto& [name, source] : site.bytes > 0 ? path : decltype(path)()) {
      flame = &flame->inner[name];
      flame->source = source;
      flame->bytes += site.bytes;
      flame->roles.of(site.role) += site.bytes;
    }
  }
  return root;
}

void add_flames(pugi::xml_node svg, const Flame& outer, double x, double y, double width_per_byte) {
  constexpr double kLetterWidth = 6.6;
  for (const auto& [name, flame] : outer.inner) {
    const double width = width_per_byte * static_cast<double>(flame.bytes);
    const std::string text = fmt::format("{}  {}  {}", name, roughly_size(flame.bytes), flame.source);
    const auto role = static_cast<Role>(std::ranges::max_element(flame.roles) - flame.roles.begin());
    pugi::xml_node box = add_element(svg, "rect", "", flame.inner.empty() ? name_of_role(role) : "frame");
    set_numbers(box, {{"x", x}, {"y", y}, {"width", std::max(width - 1, 0.5)}, {"height", kFlameRowHeight - 1}});
    add_element(box, "title", text);
    if (const auto letters = static_cast<std::size_t>(width / kLetterWidth); letters > 6)
      add_label(svg, x + 3, y + 13, "start", abbreviate(text, letters - 1), "flame");
    add_flames(svg, flame, x, y + kFlameRowHeight, width_per_byte);
    x += width;
  }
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
    add_element(cell, "p", row.users_place());
    if (!row.details().empty()) add_element(cell, "p", row.details(), "faint");
  }
}

}  // namespace

void add_peak_sections(pugi::xml_node body, const Result& result, const Peak& peak) {
  add_element(add_element(body, "p"), "strong", describe_peak(peak));
  for (const std::string& line : describe_savings(peak)) add_element(body, "p", line);
  for (const std::string& line : peak.gpu ? Words() : describe_job(result)) add_element(body, "p", line);
  for (const std::string& line : describe_beyond_live(peak)) add_element(body, "p", line);
  add_roles_over_time(body, peak);
  add_processes_over_time(body, peak);
  const Flame root = flame_of(peak);
  add_flames(add_picture(body, "The peak by line, outermost first", kFlameRowHeight * root.depth()), root, 0, 0,
             kPictureWidth / static_cast<double>(std::max<std::int64_t>(peak.live_bytes, 1)));
  add_site_table(body, peak, peak.baseline_bytes ? "Changes against the baseline" : "What was live at the peak");
  if (result.at_refusal && result.at_refusal->gpu == peak.gpu)
    add_site_table(body, *result.at_refusal, describe_peak(*result.at_refusal, "At the refusal,"));
}

}  // namespace memprobe
