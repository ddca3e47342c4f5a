#include "in_process/worker/operator/plain_inputs.h"

#include <cmath>
#include <vector>

#include "common/base/random.h"
#include "common/tensor/elements.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_data.h"

namespace memprobe {
namespace {

/// The distance from 1 to the next number of a floating dtype.
double last_place(Dtype dtype) {
  double step = 1;
  while (rounded_to(dtype, 1 + step / 2) == 1 + step / 2 && 1 + step / 2 != 1) step /= 2;
  return step;
}

void nudge_reals(Dtype dtype, std::uint64_t seed, std::span<std::byte> storage) {
  const auto bytes = static_cast<std::int64_t>(info(dtype).bytes);
  const double step = last_place(dtype);
  std::vector<double> values(storage.size() / info(dtype).bytes);
  load(dtype, storage.data(), bytes, values);
  Random random(seed);
  for (double& value : values) {
    // A whole number may be an index or a count.
    if (value != std::trunc(value)) value *= 1 + step * static_cast<double>(random.between(-2, 2));
  }
  store(dtype, values, storage.data(), bytes);
}

}  // namespace

void fill_plain(const TensorSpec& spec, std::uint64_t seed, std::span<const std::byte> file, std::uint64_t nudge,
                std::byte* storage) {
  const TensorSpec plain = in_layout(spec, Layout::contiguous);
  const Geometry geometry = geometry_of(spec);
  const std::size_t bytes = info(spec.dtype).bytes;
  std::vector<std::byte> staged(storage_bytes(spec));
  fill_dense(spec, seed, file, staged.data());
  copy_elements(
      {spec.dtype, staged.data() + static_cast<std::size_t>(geometry.offset) * bytes, spec.shape, geometry.strides},
      bytes, storage, geometry_of(plain).strides);
  if (nudge != 0 && !holds_integers(spec.dtype))
    nudge_reals(info(spec.dtype).stored_as, seed_at(seed, nudge), {storage, storage_bytes(plain)});
}

}  // namespace memprobe
