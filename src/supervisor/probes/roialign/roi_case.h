#pragma once

// One roi_align case, and the operator call that it stands for.

#include <array>

#include "supervisor/verdict/case.h"

namespace memprobe {

/// Batch index, x1, y1, x2, y2.
using Box = std::array<double, 5>;

struct Roi {
  Shape shape{1, 3, 16, 16};
  std::int64_t random_boxes = 8;  ///< used when `boxes` is empty
  std::vector<Box> boxes;
  Shape output_size{3, 3};
  Dtype dtype = Dtype::f32;
  Layout layout = Layout::contiguous;
  Layout box_layout = Layout::contiguous;
  double spatial_scale = 1;
  std::int64_t sampling_ratio = -1;
  bool aligned = false;
  bool backward = false;

  bool operator==(const Roi&) const = default;

  [[nodiscard]] bool quantized() const;
  [[nodiscard]] std::int64_t box_count() const { return boxes.empty() ? random_boxes : std::ssize(boxes); }
  [[nodiscard]] Shape pooled_shape() const { return {box_count(), shape[1], output_size[0], output_size[1]}; }
};

/// The user's boxes, or seeded ones that lie in the image or reach a little over its edges.
std::vector<Box> boxes_of(const Roi& roi, std::uint64_t seed);

/// Whether the reference can say what the box should give: it is finite and names an image of the batch.
bool is_well_formed(const Box& box, const Roi& roi);

/// Calls whichever operator this torchvision has for the case, with the arguments that its schema names.
OperatorRequest roi_request(const Roi& roi, const Catalog& catalog, const Settings& settings);

}  // namespace memprobe
