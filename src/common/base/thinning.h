#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace memprobe {

/// Keeps the highest of the points in each slot of time, at the front, and returns how many those are.
template <typename Point, typename Height>
std::size_t thin_out(std::span<Point> points, double slot_seconds, Height height_of) {
  const auto slot_of = [&](const Point& one) { return static_cast<std::int64_t>(one.seconds / slot_seconds); };
  std::size_t kept = 0;
  for (const Point& point : points) {
    if (kept == 0 || slot_of(point) > slot_of(points[kept - 1])) points[kept++] = point;
    if (height_of(point) > height_of(points[kept - 1])) points[kept - 1] = point;
  }
  return kept;
}

}  // namespace memprobe
