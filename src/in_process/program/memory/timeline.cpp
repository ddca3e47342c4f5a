#include "in_process/program/memory/timeline.h"

#include "common/base/thinning.h"

namespace memprobe::guard {
namespace {

constexpr double kFirstSlotSeconds = 0.001;

struct Timeline {
  std::size_t count;
  unsigned doublings;  ///< of its slots
  std::array<TimePoint, kMaxTimePoints + 1> points;

  void thin_out_from(std::size_t first) {
    count = first + thin_out(std::span(points).first(count).subspan(first),
                             kFirstSlotSeconds * static_cast<double>(std::uint64_t{1} << doublings),
                             [](const TimePoint& one) { return one.bytes.total(); });
  }
};

constinit std::array<Timeline, kSpaces> timelines{};

}  // namespace

void add_time_point(Space space, const TimePoint& point) {
  Timeline& timeline = timelines[space];
  timeline.points[timeline.count++] = point;
  timeline.thin_out_from(timeline.count < 2 ? 0 : timeline.count - 2);
  while (timeline.count > kMaxTimePoints) {
    ++timeline.doublings;
    timeline.thin_out_from(0);
  }
}

std::span<const TimePoint> time_points(Space space) {
  return std::span(timelines[space].points).first(timelines[space].count);
}

void forget_time_points() {
  for (Timeline& timeline : timelines) {
    if (timeline.count != 0) timeline.count = timeline.doublings = 0;
  }
}

}  // namespace memprobe::guard
