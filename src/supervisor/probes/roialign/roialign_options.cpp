#include "common/base/errors.h"
#include "common/base/names.h"
#include "common/base/numbers.h"
#include "common/tensor/shape.h"
#include "supervisor/probes/roialign/roialign.h"

namespace memprobe {
namespace {

constexpr std::int64_t kMaxBoxes = 1'000'000;

std::vector<Shape> parse_image_shapes(Text text) {
  std::vector<Shape> shapes = parse_shapes(text);
  for (const Shape& shape : shapes) {
    if (shape.size() != 4 || shape[2] == 0 || shape[3] == 0)
      throw UsageError(quote(format_shape(shape)) + " is not NxCxHxW with H and W of at least 1");
  }
  return shapes;
}

Shape parse_output_size(Text text) {
  Shape size = parse_shape(text);
  if (size.size() == 1) size.push_back(size[0]);
  if (size.size() != 2 || element_count(size) == 0)
    throw UsageError(quote(text) + " is not HxW with both at least 1, such as 7x7");
  return size;
}

Box parse_box(Text text) {
  refuse_digit_groups(text);
  const Words numbers =
      split(text.size() > 2 && (text[0] == '[' || text[0] == '(') ? text.substr(1, text.size() - 2) : text, ',');
  if (numbers.size() != 5) throw UsageError(quote(text) + " is not five numbers: BATCH,X1,Y1,X2,Y2");
  Box box{};
  std::transform(numbers.begin(), numbers.end(), box.begin(), parse_real);
  return box;
}

Words box_layout_names() {
  return {layout_names().begin(), layout_names().begin() + static_cast<int>(Layout::expanded)};
}

Layout parse_box_layout(Text text) { return static_cast<Layout>(parse_choice(text, box_layout_names())); }

}  // namespace

Subcommand roialign_command(RoiAlignOptions& roi) {
  return {"Run torchvision's roi_align, float or quantized, under the guard heap, and compare it with a reference",
          "Examples:\n  memprobe roialign\n  memprobe roialign --shape 1x1x8x8 --box 1,0,0,4,4",
          {{"--shape", "LIST", "Of the input, NxCxHxW (default 1x3x16x16)",
            [&](Text text) { append(roi.shapes, parse_image_shapes(text)); }},
           {"--rois", "N", "How many seeded boxes (default 8)",
            [&](Text text) { roi.rois = parse_integer(text, 0, kMaxBoxes); }},
           {"--box",
            "BATCH,X1,Y1,X2,Y2",
            "A box of your own; may repeat",
            [&](Text text) { roi.boxes.push_back(parse_box(text)); },
            {},
            true},
           {"--output-size", "HxW", "Bins for each box (default 3x3)",
            [&](Text text) { roi.output_size = parse_output_size(text); }},
           dtype_option(roi.dtypes, "f16, f32, f64, qu8, qi8, qi32"),
           layout_option(roi.layouts, "the input or gradient"),
           {"--box-layout", "LIST", "Of the boxes: contiguous (default), transposed, strided, offset",
            [&](Text text) { append_each(roi.box_layouts, text, parse_box_layout); }, box_layout_names()},
           {"--spatial-scale", "X", "From box to image coordinates (default 1)",
            [&](Text text) { roi.spatial_scale = parse_positive_real(text); }},
           {"--sampling-ratio", "N", "Samples a bin along each axis; 0 or less adapts to the box (default -1)",
            [&](Text text) { roi.sampling_ratio = parse_integer(text, INT32_MIN, INT32_MAX); }},
           {"--aligned", "", "Shift the boxes by half a pixel", [&](Text) { roi.aligned = true; }},
           {"--backward", "", "Check the gradient instead", [&](Text) { roi.backward = true; }}}};
}

}  // namespace memprobe
