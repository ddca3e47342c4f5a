#pragma once

// Memory over time, as a picture within a page.

#include <set>

#include <initializer_list>
#include <utility>
#include <vector>

#include "supervisor/report/html/html_page.h"

namespace memprobe {

/// Seconds and bytes.
using PlotPoints = std::vector<std::pair<double, std::int64_t>>;

/// Spans some values, from one round number to another.
class Axis {
 public:
  Axis(double least, double most, double least_range);

  [[nodiscard]] int steps() const { return steps_; }
  [[nodiscard]] double mark(int step) const { return first_ + step * step_; }
  [[nodiscard]] double place(double value, double from, double to) const {
    return from + (to - from) * (value - first_) / (steps_ * step_);
  }

 private:
  double step_;
  double first_;
  int steps_;
};

class Plot {
 public:
  /// Its axes span those points, of which there is at least one.
  Plot(pugi::xml_node parent, const std::string& title, const PlotPoints& extent);

  void add_line(const std::string& name, const std::string& style_class, const PlotPoints& points);
  /// From the foot of the plot up to the points.
  void add_area(const std::string& name, const std::string& style_class, const PlotPoints& points);
  /// A stretch of the strip under the plot.
  void add_stretch(const std::string& name, double from_seconds, double to_seconds);
  /// A line across the plot, unless that would crowd the last.
  void add_divider(const std::string& name, double seconds);
  void add_level(const std::string& name, std::int64_t bytes);
  void add_mark(const std::string& name, double seconds, std::int64_t bytes);

 private:
  [[nodiscard]] double x_of(double seconds) const;
  [[nodiscard]] double y_of(std::int64_t bytes) const;
  [[nodiscard]] std::string path_of(const PlotPoints& points) const;
  void add_legend(const std::string& text, const std::string& style_class);

  Axis time_;
  Axis memory_;
  pugi::xml_node svg_;
  double legend_x_;
  double free_x_ = 0;  ///< from where there is room for a divider
  std::set<std::string> stretches_;
};

pugi::xml_node add_picture(pugi::xml_node parent, const std::string& title, double height,
                           const std::string& style_class = "plot");
void set_numbers(pugi::xml_node shape, std::initializer_list<std::pair<const char*, double>> numbers);
void add_label(pugi::xml_node svg, double x, double y, const char* anchor, const std::string& text,
               const std::string& style_class = "");

inline constexpr double kPictureWidth = 980;

}  // namespace memprobe
