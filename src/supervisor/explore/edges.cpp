#include "supervisor/explore/edges.h"

#include <algorithm>

#include "common/tensor/shape.h"

namespace memprobe {

std::int64_t edge_size(Random& random, std::int64_t usual, std::int64_t least, std::int64_t most) {
  std::vector<std::int64_t> sizes{0, 1, 1, 2, 3, usual - 1, usual, usual + 1, usual / 2};
  for (std::int64_t width = 4; width <= std::min<std::int64_t>(most, 65536); width *= 2) {
    sizes.insert(sizes.end(), {width - 1, width, width + 1});
  }
  std::erase_if(sizes, [&](std::int64_t size) { return size < least || size > most; });
  return sizes.empty() ? least : random.pick(sizes);
}

std::int64_t element_budget(std::int64_t elements) { return std::max<std::int64_t>(elements + elements / 4, 1024); }

Layout any_dense_layout(Random& random, std::size_t rank) {
  using enum Layout;
  const Layout layout = random.pick({contiguous, contiguous, transposed, strided, offset, expanded, channels_last});
  return layout_fits(layout, rank) ? layout : contiguous;
}

std::vector<std::int64_t> steps_down(std::int64_t value, std::int64_t least) {
  std::vector<std::int64_t> steps;
  if (value > least) steps.push_back(least);
  for (std::int64_t cut = (value - least) / 2; cut > 0; cut = cut > 8 ? cut / 4 : cut / 2) steps.push_back(value - cut);
  return steps;
}

}  // namespace memprobe
