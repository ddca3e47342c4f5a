#include "supervisor/probes/roialign/roialign.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "common/base/errors.h"
#include "common/base/names.h"
#include "common/base/numbers.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "supervisor/explore/edges.h"
#include "supervisor/probes/op/op.h"
#include "supervisor/probes/preset.h"

namespace memprobe {
namespace {

/// Why these options make no sense together; empty when they do.
std::string why_invalid(const Roi& roi) {
  if (!roi.quantized() && info(roi.dtype).category != Category::floating) {
    return fmt::format("--dtype {} is neither a floating nor a quantized dtype", name_of(roi.dtype));
  }
  if (roi.quantized() && roi.backward)
    return "--backward does not exist for the quantized --dtype " + name_of(roi.dtype);
  if (roi.quantized() && roi.shape[0] != 1)
    return fmt::format("the quantized --dtype {} takes a --shape with a batch of 1", name_of(roi.dtype));
  if (roi.shape[0] == 0 && roi.boxes.empty() && roi.random_boxes > 0)
    return "--shape has no image for --rois to lie in";
  return "";
}

/// Boxes at the edges of the image and of the sampling: whole, empty, outside, and on whole pixels.
Box edge_box(const Roi& roi, Random& random) {
  const auto span = [&](std::int64_t pixels) {
    const auto size = static_cast<double>(pixels);
    const auto corner = [&] {
      return random.pick({0.0, 0.5, -1.0, -1.5, size - 1, size - 0.5, size, size + 1, size / 2, -size, 2 * size}) /
             roi.spatial_scale;
    };
    const double first = corner();
    const double second = corner();
    return std::pair(std::min(first, second), std::max(first, second));
  };
  const auto [x1, x2] = span(roi.shape[3]);
  const auto [y1, y2] = span(roi.shape[2]);
  return {static_cast<double>(random.between(0, roi.shape[0] - 1)), x1, y1, x2, y2};
}

Roi varied_roi(const Roi& base, Random& random) {
  using enum Dtype;
  Roi roi;
  roi.dtype = random.pick({base.dtype, f32, f32, f64, f16, qu8, qi8, qi32});
  std::int64_t room = element_budget(element_count(base.shape));
  for (const std::size_t d :
       random.one_in(2) ? std::array<std::size_t, 4>{3, 2, 1, 0} : std::array<std::size_t, 4>{1, 2, 0, 3}) {
    // A half holds whole numbers only up to 2,048, and the sums of large bins not even that.
    const std::int64_t most =
        std::min({room, d == 0 ? std::max<std::int64_t>(base.shape[0], 3) : room, roi.dtype == f16 ? 64 : room});
    roi.shape[d] =
        d == 0 && roi.quantized() ? 1 : edge_size(random, base.shape[d], d == 1 && random.one_in(4) ? 0 : 1, most);
    room /= std::max<std::int64_t>(roi.shape[d], 1);
  }
  for (std::size_t d = 0; d < 2; ++d)
    roi.output_size[d] = edge_size(random, base.output_size[d], 1, std::max<std::int64_t>(base.output_size[d] + 1, 8));
  const std::int64_t pooled_room = 4 * element_budget(element_count(base.pooled_shape())) /
                                   std::max<std::int64_t>(roi.shape[1] * element_count(roi.output_size), 1);
  roi.random_boxes =
      edge_size(random, base.box_count(), 0, std::clamp<std::int64_t>(pooled_room, 1, base.box_count() + 9));
  roi.spatial_scale = random.pick({base.spatial_scale, 1.0, 1.0, 0.5, 0.0625, 0.3, 2.0});
  for (std::int64_t left = random.one_in(2) ? random.between(1, 3) : 0; left > 0; --left)
    roi.boxes.push_back(edge_box(roi, random));
  roi.sampling_ratio = random.pick<std::int64_t>({base.sampling_ratio, -1, 0, 1, 2, 3});
  roi.layout = any_dense_layout(random, 4);
  roi.box_layout = random.pick({Layout::contiguous, Layout::transposed, Layout::strided, Layout::offset});
  roi.aligned = random.one_in(2);
  roi.backward = !roi.quantized() && random.one_in(3);
  return roi;
}

void shrink_boxes(const Roi& roi, std::uint64_t seed, Edits<Roi>& edits) {
  const std::vector<Box> boxes = boxes_of(roi, seed);
  for (const std::int64_t count : steps_down(roi.box_count(), 1)) {
    if (roi.boxes.empty()) edits.add([&](Roi& copy) { copy.random_boxes = count; });
    if (count > 64) continue;
    edits.add([&](Roi& copy) { copy.boxes.assign(boxes.begin(), boxes.begin() + count); });
    edits.add([&](Roi& copy) { copy.boxes.assign(boxes.end() - count, boxes.end()); });
  }
  for (std::size_t i = 1; roi.boxes.size() == 1 && i < 5; ++i) {
    for (const double plainer : {0.0, std::trunc(roi.boxes[0].at(i))})
      edits.add([&](Roi& copy) { copy.boxes[0].at(i) = plainer; });
  }
}

std::vector<Roi> smaller_rois(const Roi& roi, std::uint64_t seed) {
  Edits edits(roi);
  shrink_boxes(roi, seed, edits);
  for (std::size_t d = 0; d < 4; ++d) {
    for (const std::int64_t size : steps_down(roi.shape[d], 1)) edits.add([&](Roi& copy) { copy.shape[d] = size; });
  }
  for (std::size_t d = 0; d < 2; ++d) {
    for (const std::int64_t size : steps_down(roi.output_size[d], 1))
      edits.add([&](Roi& copy) { copy.output_size[d] = size; });
  }
  edits.add([](Roi& copy) { copy.layout = Layout::contiguous; });
  edits.add([](Roi& copy) { copy.box_layout = Layout::contiguous; });
  edits.add([](Roi& copy) { copy.dtype = Dtype::f32; });
  edits.add([](Roi& copy) { copy.spatial_scale = 1; });
  edits.add([](Roi& copy) { copy.sampling_ratio = -1; });
  edits.add([](Roi& copy) { copy.aligned = false; });
  // Valid input must stay valid, or another fault would stand in for the one being shrunk.
  const auto valid = [](const Roi& other) {
    return std::all_of(other.boxes.begin(), other.boxes.end(),
                       [&](const Box& box) { return is_well_formed(box, other); });
  };
  std::vector<Roi> all = edits.all();
  if (valid(roi)) std::erase_if(all, std::not_fn(valid));
  return all;
}

Case describe(const Roi& roi) {
  const Roi usual;
  Case planned{{.title = fmt::format("{} {}, {}", name_of(roi.dtype), format_shape(roi.shape),
                                     counted(static_cast<std::uint64_t>(roi.box_count()), "box", "boxes")),
                .words = {"--shape", format_shape(roi.shape)},
                .params = {{"shape", roi.shape},
                           {"rois", roi.box_count()},
                           {"output_size", roi.output_size},
                           {"dtype", name_of(roi.dtype)},
                           {"layout", name_of(roi.layout)},
                           {"box_layout", name_of(roi.box_layout)},
                           {"spatial_scale", roi.spatial_scale},
                           {"sampling_ratio", roi.sampling_ratio},
                           {"aligned", roi.aligned},
                           {"backward", roi.backward}}}};
  if (roi.boxes.empty()) add_option(planned, {"--rois", std::to_string(roi.random_boxes)}, "");
  for (const Box& box : roi.boxes) {
    add_option(planned, {"--box", fmt::format("{}", fmt::join(box, ","))}, "");
    planned.label.params["boxes"].push_back(planned.label.words.back());
  }
  if (roi.output_size != usual.output_size)
    add_option(planned, {"--output-size", format_shape(roi.output_size)}, "to " + format_shape(roi.output_size));
  if (roi.dtype != usual.dtype) add_option(planned, {"--dtype", name_of(roi.dtype)}, "");
  if (roi.layout != usual.layout) add_option(planned, {"--layout", name_of(roi.layout)}, name_of(roi.layout));
  if (roi.box_layout != usual.box_layout)
    add_option(planned, {"--box-layout", name_of(roi.box_layout)}, name_of(roi.box_layout) + " boxes");
  if (roi.spatial_scale != usual.spatial_scale)
    add_option(planned, {"--spatial-scale", fmt::format("{}", roi.spatial_scale)},
               fmt::format("scale {}", roi.spatial_scale));
  if (roi.sampling_ratio != usual.sampling_ratio)
    add_option(planned, {"--sampling-ratio", std::to_string(roi.sampling_ratio)},
               fmt::format("ratio {}", roi.sampling_ratio));
  if (roi.aligned) add_option(planned, {"--aligned"}, "aligned");
  if (roi.backward) add_option(planned, {"--backward"}, "backward");
  return planned;
}

/// The tensors, and the reference's copies of them in double.
std::uint64_t memory_bytes(const Roi& roi) {
  std::uint64_t pooled = 1;
  for (const std::int64_t size : roi.pooled_shape())
    pooled = saturating_multiply(pooled, static_cast<std::uint64_t>(size));
  const auto image = static_cast<std::uint64_t>(element_count(roi.shape));
  const std::uint64_t element_bytes = info(roi.dtype).bytes + sizeof(double);
  return saturating_add(saturating_multiply(pooled, element_bytes),
                        image * (element_bytes + (roi.backward ? 4 * sizeof(double) : 0)));
}

Case make_case(const Roi& roi, Origin origin, const Catalog& catalog, const Settings& settings) {
  Case planned = describe(roi);
  if (const std::string why = why_invalid(roi); !why.empty()) {
    planned.work = Trouble{Obstacle::misuse, why};
    return planned;
  }
  if (settings.on_nvidia() && roi.quantized()) {
    planned.work = Trouble{Obstacle::not_applicable, "quantized roi_align has no CUDA kernel"};
    return planned;
  }
  planned.rules.origin = origin;
  planned.rules.known_valid = true;
  planned.launch.memory_bytes = memory_bytes(roi);
  planned.work = preset_work([&] { return roi_request(roi, catalog, settings); });
  if (const auto* request = std::get_if<OperatorRequest>(&planned.work)) {
    planned.label.params["op"] = request->program.calls[0].schema.name;
    if (!request->roi_align) {
      planned.rules.known_valid = false;
      planned.label.notes.emplace_back(
          "a box is malformed or names no image of the batch, so there is no reference to compare with");
    }
  }
  add_family(
      planned, roi, varied_roi, [seed = settings.seed](const Roi& other) { return smaller_rois(other, seed); },
      [catalog, &settings](const Roi& other) { return make_case(other, Origin::variation, catalog, settings); });
  return planned;
}

/// Float and quantized, with each argument contiguous and not: a kernel must copy the latter, and keep the copy alive.
std::vector<Roi> default_rois() {
  std::vector<Roi> all{Roi{}};
  multiply(all, &Roi::dtype, {Dtype::f32, Dtype::qu8});
  multiply(all, &Roi::layout, {Layout::contiguous, Layout::channels_last});
  multiply(all, &Roi::box_layout, {Layout::contiguous, Layout::transposed});
  all.push_back({.shape = {2, 3, 16, 16}, .dtype = Dtype::f64, .sampling_ratio = 2, .aligned = true});
  all.push_back({.shape = {2, 3, 16, 16}, .backward = true});
  all.push_back({.layout = Layout::transposed, .box_layout = Layout::transposed, .backward = true});
  return all;
}

}  // namespace

std::vector<Case> plan_roialign(const RoiAlignOptions& options, const Catalog& catalog, const Settings& settings) {
  if (options.rois && !options.boxes.empty()) throw UsageError("--rois and --box exclude each other");
  limit_cases({options.shapes.size(), options.dtypes.size(), options.layouts.size(), options.box_layouts.size()});
  const Roi usual;
  std::vector<Roi> all{{.random_boxes = options.rois.value_or(usual.random_boxes),
                        .boxes = options.boxes,
                        .output_size = options.output_size.value_or(usual.output_size),
                        .spatial_scale = options.spatial_scale.value_or(usual.spatial_scale),
                        .sampling_ratio = options.sampling_ratio.value_or(usual.sampling_ratio),
                        .aligned = options.aligned,
                        .backward = options.backward}};
  multiply(all, &Roi::shape, options.shapes);
  multiply(all, &Roi::dtype, options.dtypes);
  multiply(all, &Roi::layout, options.layouts);
  multiply(all, &Roi::box_layout, options.box_layouts);
  const bool bare = options == RoiAlignOptions{};
  std::vector<Case> cases;
  for (const Roi& roi : bare ? default_rois() : all) {
    validate_shape(roi.pooled_shape());
    cases.push_back(make_case(roi, bare ? Origin::default_set : Origin::user, catalog, settings));
  }
  require_a_runnable_case(cases);
  return cases;
}

}  // namespace memprobe
