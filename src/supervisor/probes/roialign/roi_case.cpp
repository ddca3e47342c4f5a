#include "supervisor/probes/roialign/roi_case.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "common/tensor/dtype.h"
#include "common/tensor/elements.h"
#include "supervisor/probes/op/op.h"

namespace memprobe {
namespace {

constexpr double kInputScale = 1.0 / 128;

Value real_value(double real) { return {.kind = Value::Kind::real, .number = Number::of_real(real)}; }

/// Gives the boxes the finest power-of-two scale at which their dtype holds every coordinate.
void choose_quantization(TensorSpec& boxes) {
  const DtypeInfo& type = info(boxes.dtype);
  double least = 0;
  double most = 0;
  for (const Number& value : boxes.values) {
    if (!std::isfinite(value.real)) continue;
    least = std::min(least, value.real);
    most = std::max(most, value.real);
  }
  boxes.zero_point = type.least == 0 && least < 0 ? 128 : 0;
  const auto room = static_cast<double>(std::min<std::int64_t>(type.most - boxes.zero_point, 1 << 20));
  for (boxes.scale = 0.125; std::max(most, -least) / boxes.scale > room;) boxes.scale *= 2;
}

/// The same numbers as the plain integers that a quantized tensor stores.
TensorSpec as_stored_integers(TensorSpec spec) {
  const DtypeInfo& type = info(spec.dtype);
  for (Number& value : spec.values) {
    const double level =
        std::isnan(value.real) ? 0 : std::nearbyint(value.real / spec.scale) + static_cast<double>(spec.zero_point);
    value = Number::of_integer(
        static_cast<std::int64_t>(std::clamp(level, static_cast<double>(type.least), static_cast<double>(type.most))));
  }
  spec.dtype = type.stored_as;
  return spec;
}

bool has_argument(const Schema& schema, const std::string& name) {
  return std::any_of(schema.arguments.begin(), schema.arguments.end(),
                     [&](const Parameter& parameter) { return parameter.name == name; });
}

/// Up to torchvision 0.27, roi_align takes quantized tensors; from 0.28, qroi_align takes their integers.
Schema schema_for(const Roi& roi, const Catalog& catalog) {
  if (roi.quantized()) {
    if (auto schema = catalog("torchvision::qroi_align").schema) return *schema;
  }
  return find_schema(catalog, roi.backward ? "torchvision::_roi_align_backward" : "torchvision::roi_align");
}

}  // namespace

bool Roi::quantized() const { return info(dtype).category == Category::quantized; }

std::vector<Box> boxes_of(const Roi& roi, std::uint64_t seed) {
  if (!roi.boxes.empty()) return roi.boxes;
  Random random(seed);
  const auto span = [&](std::int64_t pixels) {
    const double size = static_cast<double>(pixels) / roi.spatial_scale;
    const auto corner = [&] { return std::round(random.real(-0.1 * size, 1.1 * size) * 100) / 100; };
    const double first = corner();
    const double second = corner();
    return std::pair(std::min(first, second), std::max(first, second));
  };
  std::vector<Box> boxes;
  for (std::int64_t i = 0; i < roi.random_boxes; ++i) {
    const auto batch = static_cast<double>(random.between(0, roi.shape[0] - 1));
    const auto [x1, x2] = span(roi.shape[3]);
    const auto [y1, y2] = span(roi.shape[2]);
    boxes.push_back({batch, x1, y1, x2, y2});
  }
  return boxes;
}

bool is_well_formed(const Box& box, const Roi& roi) {
  const Dtype precision = roi.quantized() ? Dtype::f32 : roi.dtype;
  const auto is_finite = [&](double value) {
    return std::fabs(rounded_to(precision, rounded_to(precision, value) * roi.spatial_scale)) < 0x1p31;
  };
  const bool inverted = roi.aligned && (box[3] < box[1] || box[4] < box[2]);
  return std::all_of(box.begin(), box.end(), is_finite) && !inverted && box[0] >= 0 &&
         rounded_to(precision, box[0]) < static_cast<double>(roi.shape[0]);
}

OperatorRequest roi_request(const Roi& roi, const Catalog& catalog, const Settings& settings) {
  const Schema schema = schema_for(roi, catalog);
  const std::vector<Box> listed = boxes_of(roi, settings.seed);
  TensorSpec source{roi.dtype, roi.backward ? roi.pooled_shape() : roi.shape, roi.layout};
  TensorSpec boxes{roi.dtype, {roi.box_count(), 5}, roi.box_layout, listed.empty() ? Fill::random : Fill::values};
  for (const Box& box : listed)
    std::transform(box.begin(), box.end(), std::back_inserter(boxes.values), Number::of_real);
  if (roi.quantized()) {
    source.scale = kInputScale;
    source.zero_point = roi.dtype == Dtype::qu8 ? 120 : -8;
    source.fill = Fill::range;
    source.values = {Number::of_real(-0.9), Number::of_real(1)};
    choose_quantization(boxes);
  }
  const RoiAlignCheck check{roi.shape,   roi.output_size[0], roi.output_size[1], roi.spatial_scale, roi.sampling_ratio,
                            roi.aligned, roi.backward,       source.zero_point,  boxes.scale,       boxes.zero_point};
  if (has_argument(schema, "input_scale")) {
    source = as_stored_integers(source);
    if (has_argument(schema, "rois_scale")) boxes = as_stored_integers(boxes);
    if (!has_argument(schema, "rois_scale")) boxes.dtype = Dtype::f32;
  }

  const std::map<std::string, Value> by_name{{"input", tensor_value(source)},
                                             {"grad", tensor_value(source)},
                                             {"rois", tensor_value(boxes)},
                                             {"input_scale", real_value(kInputScale)},
                                             {"input_zero_point", integer_value(check.input_zero_point)},
                                             {"rois_scale", real_value(check.box_scale)},
                                             {"rois_zero_point", integer_value(check.box_zero_point)},
                                             {"spatial_scale", real_value(roi.spatial_scale)},
                                             {"pooled_height", integer_value(check.pooled_height)},
                                             {"pooled_width", integer_value(check.pooled_width)},
                                             {"batch_size", integer_value(roi.shape[0])},
                                             {"channels", integer_value(roi.shape[1])},
                                             {"height", integer_value(roi.shape[2])},
                                             {"width", integer_value(roi.shape[3])},
                                             {"sampling_ratio", integer_value(roi.sampling_ratio)},
                                             {"aligned", boolean_value(roi.aligned)}};
  OperatorRequest request = operator_request({call_by_names(schema, by_name)}, settings);
  if (std::all_of(listed.begin(), listed.end(), [&](const Box& box) { return is_well_formed(box, roi); }))
    request.roi_align = check;
  return request;
}

}  // namespace memprobe
