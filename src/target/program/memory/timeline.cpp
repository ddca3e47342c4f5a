#include "target/program/memory/timeline.h"

#include <utility>

namespace memprobe::guard {
namespace {

constexpr double kFirstSlotSeconds = 0.001;

constinit std::array<TimePoint, kMaxTimePoints + 1> points{};
constinit std::size_t point_count = 0;
constinit double slot_seconds = kFirstSlotSeconds;

void append_point(const TimePoint point) {
  const auto slot_of = [](const TimePoint& one) { return static_cast<std::int64_t>(one.seconds / slot_seconds); };
  if (point_count == 0 || slot_of(point) > slot_of(points[point_count - 1])) points[point_count++] = point;
  if (point.bytes.total() > points[point_count - 1].bytes.total()) points[point_count - 1] = point;
}

}  // namespace

void add_time_point(const TimePoint& point) {
  append_point(point);
  while (point_count > kMaxTimePoints) {
    slot_seconds *= 2;
    for (const TimePoint& earlier : std::span(points).first(std::exchange(point_count, 0))) append_point(earlier);
  }
}

std::span<const TimePoint> time_points() { return std::span(points).first(point_count); }

void forget_time_points() {
  point_count = 0;
  slot_seconds = kFirstSlotSeconds;
}

}  // namespace memprobe::guard
