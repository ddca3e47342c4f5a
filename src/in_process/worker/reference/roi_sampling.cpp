#include "in_process/worker/reference/roi_sampling.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "common/tensor/elements.h"

namespace memprobe {
namespace {

/// A value as the kernel computes it, and a bound on how far any order of rounding could move it. The bound stays 0
/// while every step is exact, as with whole-numbered boxes.
struct Rounded {
  double value = 0;
  double error = 0;
};

class Arithmetic {
 public:
  explicit Arithmetic(Dtype precision) : precision_(precision), epsilon_(epsilon_of(precision)) {}

  [[nodiscard]] Rounded of(double value) const { return round(value, 0); }
  [[nodiscard]] Rounded add(Rounded a, Rounded b) const { return round(Wide{a.value} + b.value, a.error + b.error); }
  [[nodiscard]] Rounded multiply(Rounded a, Rounded b) const {
    return round(Wide{a.value} * b.value, a.error * std::fabs(b.value) + b.error * std::fabs(a.value));
  }
  [[nodiscard]] Rounded divide(Rounded a, std::int64_t count) const {
    const Rounded divisor = of(static_cast<double>(count));
    return round(Wide{a.value} / divisor.value,
                 (a.error + divisor.error * std::fabs(a.value) / divisor.value) / divisor.value);
  }

 private:
  using Wide = long double;

  [[nodiscard]] Rounded round(Wide exact, double error) const {
    const auto wide = static_cast<double>(exact);
    const double value = precision_ == Dtype::f32 ? static_cast<float>(wide) : rounded_to(precision_, wide);
    return {value, error + (value == exact && error == 0 ? 0 : epsilon_ * std::fabs(value))};
  }

  Dtype precision_;
  double epsilon_;
};

using Weights = std::map<std::int64_t, PixelWeight>;

/// Spreads one sample over the two pixels around it.
void add_sample(Rounded at, double share, std::int64_t pixels, Weights& weights) {
  const auto size = static_cast<double>(pixels);
  const bool on_image = at.value >= -1 && at.value <= size;
  const bool on_edge = at.error > 0 && std::min(std::fabs(at.value + 1), std::fabs(at.value - size)) <= at.error;
  if (!on_image && !on_edge) return;
  const double position = std::clamp(at.value, 0.0, size - 1);
  const auto first = static_cast<std::int64_t>(std::max(position - at.error, 0.0));
  const auto last = static_cast<std::int64_t>(std::min(position + at.error + 1, size - 1));
  for (std::int64_t pixel = first; pixel <= last; ++pixel) {
    const double weight = std::max(1 - std::fabs(position - static_cast<double>(pixel)), 0.0);
    if (on_image) weights[pixel].weight += share * weight;
    weights[pixel].doubt += share * (at.error + (on_edge ? weight : 0));
  }
}

Weights sample_bin(const Arithmetic& math, Rounded bin_start, Rounded bin_size, std::int64_t samples,
                   std::int64_t pixels) {
  Weights weights;
  for (std::int64_t i = 0; i < samples; ++i) {
    const Rounded step = math.divide(math.multiply(math.of(static_cast<double>(i) + 0.5), bin_size), samples);
    add_sample(math.add(bin_start, step), 1 / static_cast<double>(samples), pixels, weights);
  }
  return weights;
}

/// Raises the doubt of `weights` until `other` lies within it.
void admit(const Weights& other, Weights& weights) {
  for (const auto& entry : other) weights.try_emplace(entry.first);
  for (auto& [pixel, own] : weights) {
    const auto found = other.find(pixel);
    const PixelWeight theirs = found == other.end() ? PixelWeight{} : found->second;
    own.doubt = std::max(own.doubt, std::fabs(own.weight - theirs.weight) + theirs.doubt);
  }
}

}  // namespace

double epsilon_of(Dtype precision) {
  switch (precision) {
    case Dtype::f16: return 0x1p-10;
    case Dtype::bf16: return 0x1p-7;
    case Dtype::f64: return 0x1p-52;
    default: return 0x1p-23;
  }
}

AxisSampling sample_axis(const RoiAlignCheck& asked, Dtype precision, double box_start, double box_end,
                         std::int64_t bins, std::int64_t pixels) {
  const Arithmetic math(precision);
  const auto to_image = [&](double coordinate) {
    return math.add(math.multiply(math.of(coordinate), math.of(asked.spatial_scale)),
                    math.of(asked.aligned ? -0.5 : 0));
  };
  const Rounded start = to_image(box_start);
  Rounded extent = math.add(to_image(box_end), {-start.value, start.error});
  if (!asked.aligned && extent.value < 1) extent = {1, extent.value + extent.error < 1 ? 0 : extent.error};
  const Rounded bin_size = math.divide(extent, bins);
  const auto samples_for = [&](double size) {
    return asked.sampling_ratio > 0 ? asked.sampling_ratio : static_cast<std::int64_t>(std::ceil(std::max(size, 0.0)));
  };

  AxisSampling axis{.samples_per_bin = samples_for(bin_size.value)};
  for (std::int64_t bin = 0; bin < bins; ++bin) {
    const Rounded bin_start = math.add(start, math.multiply(math.of(static_cast<double>(bin)), bin_size));
    Weights weights = sample_bin(math, bin_start, bin_size, axis.samples_per_bin, pixels);
    for (const double size : {bin_size.value - bin_size.error, bin_size.value + bin_size.error}) {
      if (samples_for(size) == axis.samples_per_bin) continue;
      admit(sample_bin(math, bin_start, bin_size, samples_for(size), pixels), weights);
    }
    auto& listed = axis.bins.emplace_back();
    for (const auto& [pixel, weight] : weights) listed.push_back({pixel, weight.weight, weight.doubt});
  }
  return axis;
}

}  // namespace memprobe
