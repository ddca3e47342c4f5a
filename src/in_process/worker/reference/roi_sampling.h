#pragma once

// Where roi_align samples along one axis. Bilinear sampling is separable, so two of these describe a box.

#include <cstdint>
#include <vector>

#include "memprobe/request.h"

namespace memprobe {

/// What one pixel contributes to a bin's mean.
struct PixelWeight {
  std::int64_t pixel = 0;
  double weight = 0;
  double doubt = 0;  ///< how far a correct kernel's weight may be from it, through rounding
};

struct AxisSampling {
  std::vector<std::vector<PixelWeight>> bins;
  std::int64_t samples_per_bin = 0;
};

/// The relative rounding error of one operation in a floating dtype.
double epsilon_of(Dtype precision);

/// Coordinates and sample counts are computed in the kernel's `precision`. Two steps are not continuous: the count of
/// samples, and whether a sample lies on the image. Where rounding decides one of them, either side is accepted.
AxisSampling sample_axis(const RoiAlignCheck& asked, Dtype precision, double box_start, double box_end,
                         std::int64_t bins, std::int64_t pixels);

}  // namespace memprobe
