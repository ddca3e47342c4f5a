#include "target/program/memory/timeline.h"

#include "common/base/thinning.h"

namespace memprobe::guard {
namespace {

constexpr double kFirstSlotSeconds = 0.001;

constinit std::array<TimePoint, kMaxTimePoints + 1> points{};
constinit std::size_t point_count = 0;
constinit double slot_seconds = kFirstSlotSeconds;

void thin_out_from(std::size_t first) {
  point_count = first + thin_out(std::span(points).first(point_count).subspan(first), slot_seconds,
                                 [](const TimePoint& one) { return one.bytes.total(); });
}

}  // namespace

void add_time_point(const TimePoint& point) {
  points[point_count++] = point;
  thin_out_from(point_count < 2 ? 0 : point_count - 2);
  while (point_count > kMaxTimePoints) {
    slot_seconds *= 2;
    thin_out_from(0);
  }
}

std::span<const TimePoint> time_points() { return std::span(points).first(point_count); }

void forget_time_points() {
  point_count = 0;
  slot_seconds = kFirstSlotSeconds;
}

}  // namespace memprobe::guard
