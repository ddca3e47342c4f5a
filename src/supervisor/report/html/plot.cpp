#include "supervisor/report/html/plot.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace memprobe {
namespace {

// The plot within its picture.
constexpr double kPlotLeft = 80;
constexpr double kPlotRight = 940;
constexpr double kPlotTop = 40;
constexpr double kPlotBottom = 260;

double mebibytes_of(std::int64_t bytes) { return static_cast<double>(bytes) / (1U << 20U); }

Axis time_axis(const PlotPoints& points) {
  const auto [least, most] = std::ranges::minmax(points);
  return {least.first, most.first, 1e-3};
}

Axis memory_axis(const PlotPoints& points) {
  const auto [least, most] = std::ranges::minmax(points, {}, &PlotPoints::value_type::second);
  return {mebibytes_of(least.second), mebibytes_of(most.second), 2};
}

}  // namespace

Axis::Axis(double least, double most, double least_range) {
  const double range = std::max(most - least, least_range);
  step_ = std::pow(10, std::floor(std::log10(range)));
  step_ /= range < 2 * step_ ? 5 : (range < 5 * step_ ? 2 : 1);
  first_ = std::floor(least / step_) * step_;
  steps_ = static_cast<int>(std::ceil((least + range - first_) / step_));
}

pugi::xml_node add_picture(pugi::xml_node parent, const std::string& title, double height,
                           const std::string& style_class) {
  add_element(parent, "h2", title);
  pugi::xml_node svg = add_element(parent, "svg", "", "picture " + style_class);
  svg.append_attribute("viewBox") = fmt::format("0 0 {} {}", kPictureWidth, height).c_str();
  svg.append_attribute("role") = "img";
  add_element(svg, "title", title);
  return svg;
}

void set_numbers(pugi::xml_node shape, std::initializer_list<std::pair<const char*, double>> numbers) {
  for (const auto& [name, value] : numbers) shape.append_attribute(name) = fmt::format("{:.1f}", value).c_str();
}

void add_label(pugi::xml_node svg, double x, double y, const char* anchor, const std::string& text,
               const std::string& style_class) {
  pugi::xml_node label = add_element(svg, "text", text, style_class);
  set_numbers(label, {{"x", x}, {"y", y}});
  label.append_attribute("text-anchor") = anchor;
}

Plot::Plot(pugi::xml_node parent, const std::string& title, const PlotPoints& extent)
    : time_(time_axis(extent)),
      memory_(memory_axis(extent)),
      svg_(add_picture(parent, title, kPlotBottom + 50)),
      legend_x_(kPlotLeft) {
  for (int step = 0; step <= memory_.steps(); ++step) {
    const double y = memory_.place(memory_.mark(step), kPlotBottom, kPlotTop);
    set_numbers(svg_.append_child("line"), {{"x1", kPlotLeft}, {"x2", kPlotRight}, {"y1", y}, {"y2", y}});
    add_label(svg_, kPlotLeft - 8, y + 4, "end", fmt::format("{:g} MiB", memory_.mark(step)));
  }
  for (int step = 0; step <= time_.steps(); ++step)
    add_label(svg_, x_of(time_.mark(step)), kPlotBottom + 24, "middle", fmt::format("{:g} s", time_.mark(step)));
}

double Plot::x_of(double seconds) const { return time_.place(seconds, kPlotLeft, kPlotRight); }

double Plot::y_of(std::int64_t bytes) const { return memory_.place(mebibytes_of(bytes), kPlotBottom, kPlotTop); }

std::string Plot::path_of(const PlotPoints& points) const {
  std::string path;
  for (const auto& [seconds, bytes] : points) path += fmt::format("{:.1f},{:.1f} ", x_of(seconds), y_of(bytes));
  return path;
}

void Plot::add_legend(const std::string& text, const std::string& style_class) {
  constexpr double kLetterWidth = 6;
  add_label(svg_, legend_x_, 14, "start", text, style_class);
  legend_x_ += kLetterWidth * static_cast<double>(text.size() + 1);
}

void Plot::add_line(const std::string& name, const std::string& style_class, const PlotPoints& points) {
  add_element(svg_, "polyline", "", style_class).append_attribute("points") = path_of(points).c_str();
  add_legend("— " + name, style_class);
}

void Plot::add_area(const std::string& name, const std::string& style_class, const PlotPoints& points) {
  const std::string path = path_of(points) + path_of({{points.back().first, 0}, {points.front().first, 0}});
  add_element(svg_, "polygon", "", style_class).append_attribute("points") = path.c_str();
  add_legend("■ " + name, style_class);
}

void Plot::add_stretch(const std::string& name, double from_seconds, double to_seconds) {
  constexpr double kRoomForName = 90;
  const std::string style_class = "phase-" + name;
  pugi::xml_node stretch = add_element(svg_, "rect", "", style_class);
  set_numbers(stretch, {{"x", x_of(from_seconds)},
                        {"y", kPlotBottom + 2},
                        {"width", x_of(to_seconds) - x_of(from_seconds)},
                        {"height", 8}});
  add_element(stretch, "title", name);
  if (stretches_.insert(name).second)
    add_label(svg_, kPlotLeft + kRoomForName * static_cast<double>(stretches_.size() - 1), kPlotBottom + 44, "start",
              "▬ " + name, style_class);
}

void Plot::add_divider(const std::string& name, double seconds) {
  constexpr double kRoomForName = 52;
  const double x = x_of(seconds);
  if (x < free_x_) return;
  free_x_ = x + kRoomForName;
  set_numbers(svg_.append_child("line"), {{"x1", x}, {"x2", x}, {"y1", kPlotTop - 16}, {"y2", kPlotBottom}});
  add_label(svg_, x + 3, kPlotTop - 6, "start", name);
}

void Plot::add_level(const std::string& name, std::int64_t bytes) {
  set_numbers(add_element(svg_, "line", "", "limit"),
              {{"x1", kPlotLeft}, {"x2", kPlotRight}, {"y1", y_of(bytes)}, {"y2", y_of(bytes)}});
  add_label(svg_, kPlotLeft + 4, y_of(bytes) - 4, "start", name, "limit");
}

void Plot::add_mark(const std::string& name, double seconds, std::int64_t bytes) {
  set_numbers(add_element(svg_, "circle", "", "limit"), {{"cx", x_of(seconds)}, {"cy", y_of(bytes)}, {"r", 4}});
  add_label(svg_, x_of(seconds), y_of(bytes) - 8, "middle", name, "limit");
}

}  // namespace memprobe
