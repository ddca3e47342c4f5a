#include "in_process/worker/reference/roi_align.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "common/tensor/dtype.h"
#include "common/tensor/elements.h"
#include "common/tensor/shape.h"
#include "in_process/worker/reference/form.h"
#include "in_process/worker/reference/roi_sampling.h"

namespace memprobe {
namespace {

/// One element of the reference, summed in double.
struct Sum {
  double value = 0;
  double doubt = 0;      ///< from the doubt of the weights
  double magnitude = 0;  ///< the sum of the terms' sizes
  double terms = 0;      ///< how many additions the kernel makes

  void add(const PixelWeight& y, const PixelWeight& x, double source, double source_size) {
    const double weight = y.weight * x.weight;
    const double most = (y.weight + y.doubt) * (x.weight + x.doubt);
    value += weight * source;
    doubt += (most - weight) * std::fabs(source);
    magnitude += most * source_size;
  }
};

class Reference {
 public:
  Reference(const RoiAlignCheck& asked, const TensorView& source, const TensorView& boxes, const TensorView& output)
      : asked_(asked),
        quantized_(holds_integers(source.dtype)),
        precision_(quantized_ ? Dtype::f32 : source.dtype),
        channels_(asked.input_shape[1]),
        height_(asked.input_shape[2]),
        width_(asked.input_shape[3]),
        source_(load_all(source)),
        boxes_(load_all(boxes)),
        output_(load_all(output)),
        output_shape_(output.sizes),
        gradient_(asked.backward ? output_.size() : 0) {
    if (!holds_integers(boxes.dtype)) return;
    for (double& value : boxes_) value = (value - static_cast<double>(asked.box_zero_point)) * asked.box_scale;
  }

  std::optional<Mismatch> check() {
    for (std::size_t box = 0; box < boxes_.size() / 5; ++box) {
      if (auto mismatch = visit_box(box)) return mismatch;
    }
    for (std::size_t i = 0; i < gradient_.size(); ++i) {
      if (auto mismatch = compare(i, gradient_[i])) return mismatch;
    }
    return std::nullopt;
  }

 private:
  /// Forward, compares the box's outputs. Backward, adds its share to the gradient.
  std::optional<Mismatch> visit_box(std::size_t box) {
    const double* corners = &boxes_[5 * box];
    const AxisSampling xs = sample_axis(asked_, precision_, corners[1], corners[3], asked_.pooled_width, width_);
    const AxisSampling ys = sample_axis(asked_, precision_, corners[2], corners[4], asked_.pooled_height, height_);
    const double terms = 4 * static_cast<double>(xs.samples_per_bin + 1) * static_cast<double>(ys.samples_per_bin + 1);
    auto pooled = box * static_cast<std::size_t>(channels_) * ys.bins.size() * xs.bins.size();
    for (std::int64_t channel = 0; channel < channels_; ++channel) {
      const std::int64_t plane = (static_cast<std::int64_t>(corners[0]) * channels_ + channel) * height_ * width_;
      for (const auto& rows : ys.bins) {
        for (const auto& columns : xs.bins) {
          if (auto mismatch = visit_bin(plane, rows, columns, terms, pooled++)) return mismatch;
        }
      }
    }
    return std::nullopt;
  }

  std::optional<Mismatch> visit_bin(std::int64_t plane, const std::vector<PixelWeight>& rows,
                                    const std::vector<PixelWeight>& columns, double terms, std::size_t pooled) {
    const auto zero = static_cast<double>(asked_.input_zero_point);
    Sum sum{.value = zero, .terms = terms};
    for (const PixelWeight& y : rows) {
      for (const PixelWeight& x : columns) {
        const auto pixel = static_cast<std::size_t>(plane + y.pixel * width_ + x.pixel);
        if (asked_.backward) {
          gradient_[pixel].add(y, x, source_[pooled], std::fabs(source_[pooled]));
          gradient_[pixel].terms += terms * std::min(1.0, 4 * (y.weight + y.doubt) * (x.weight + x.doubt)) + 1;
        } else {
          sum.add(y, x, source_[pixel] - zero, std::fabs(source_[pixel]) + std::fabs(zero));
        }
      }
    }
    return asked_.backward ? std::nullopt : compare(pooled, sum);
  }

  [[nodiscard]] std::optional<Mismatch> compare(std::size_t position, const Sum& sum) const {
    const double underflow = precision_ == Dtype::f16 ? 0x1p-24 * sum.terms : 0;
    const double rounding = epsilon_of(precision_) * (sum.terms + 8) * sum.magnitude + underflow;
    const double tolerance = sum.doubt + rounding + (quantized_ ? 0.5 : 0);
    if (std::fabs(output_[position] - sum.value) <= tolerance) return std::nullopt;
    Shape index = output_shape_;
    auto rest = static_cast<std::int64_t>(position);
    for (std::size_t d = index.size(); d-- > 0; rest /= output_shape_[d]) index[d] = rest % output_shape_[d];
    return Mismatch{"output", fmt::format("output[{}] is {:.9g}, and the reference is {:.9g} give or take {:.2g}",
                                          fmt::join(index, ","), output_[position], sum.value, tolerance)};
  }

  const RoiAlignCheck& asked_;
  bool quantized_;
  Dtype precision_;
  std::int64_t channels_;
  std::int64_t height_;
  std::int64_t width_;
  std::vector<double> source_;
  std::vector<double> boxes_;
  std::vector<double> output_;
  Shape output_shape_;
  std::vector<Sum> gradient_;
};

}  // namespace

std::optional<Mismatch> check_roi_align(const RoiAlignCheck& asked, const TensorView& source, const TensorView& boxes,
                                        const TensorView& output) {
  const Shape shape = asked.backward
                          ? asked.input_shape
                          : Shape{boxes.sizes[0], asked.input_shape[1], asked.pooled_height, asked.pooled_width};
  if (auto mismatch = check_form("output", output, source.dtype, shape)) return mismatch;
  return element_count(shape) == 0 ? std::nullopt : Reference(asked, source, boxes, output).check();
}

}  // namespace memprobe
