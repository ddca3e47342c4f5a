#include "supervisor/probes/topk/topk.h"

#include <fmt/format.h>

#include "common/base/names.h"
#include "common/base/numbers.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_data.h"
#include "common/tensor/tensor_literal.h"
#include "supervisor/explore/edges.h"
#include "supervisor/probes/op/op.h"
#include "supervisor/probes/preset.h"

namespace memprobe {
namespace {

struct Topk {
  Shape shape;
  std::int64_t k = 0;
  std::int64_t dim = -1;
  Dtype dtype = Dtype::f32;
  Layout layout = Layout::contiguous;
  TopkValues values = TopkValues::random;
  bool smallest = false;
  bool unsorted = false;

  bool operator==(const Topk&) const = default;

  [[nodiscard]] std::int64_t rank() const { return std::max<std::int64_t>(std::ssize(shape), 1); }
  [[nodiscard]] bool has_dim() const { return dim >= -rank() && dim < rank(); }
  [[nodiscard]] std::size_t axis() const { return static_cast<std::size_t>((dim + rank()) % rank()); }
  [[nodiscard]] std::int64_t length() const { return shape.empty() || !has_dim() ? 1 : shape[axis()]; }
};

/// Why these options make no sense together; empty when they do.
std::string why_invalid(const Topk& topk) {
  const std::string shape = format_shape(topk.shape);
  if (!topk.has_dim())
    return fmt::format("--dim {} is not a dimension of {}, which takes {} to {}", topk.dim, shape, -topk.rank(),
                       topk.rank() - 1);
  if (topk.k > topk.length())
    return fmt::format("--k {} is more than the {} along that dimension of {}", topk.k, topk.length(), shape);
  if (!layout_fits(topk.layout, topk.shape.size()))
    return fmt::format("--layout {} does not fit the rank of {}", name_of(topk.layout), shape);
  if (topk.values == TopkValues::nan && holds_integers(topk.dtype))
    return "--values nan needs a floating dtype, not " + name_of(topk.dtype);
  return "";
}

TensorSpec input_of(const Topk& topk) {
  constexpr std::array kFills{Fill::random,     Fill::values,   Fill::ascending,
                              Fill::descending, Fill::some_nan, Fill::some_inf};
  TensorSpec spec{topk.dtype, topk.shape, topk.layout, kFills.at(static_cast<std::size_t>(topk.values))};
  const DtypeInfo& type = info(topk.dtype);
  if (spec.fill == Fill::values) spec.values = {Number::of_integer(1)};
  if (spec.fill == Fill::random && type.category == Category::integer) {
    spec.fill = Fill::range;
    spec.values = {Number::of_integer(type.least), Number::of_integer(type.most)};
  }
  if (type.category == Category::quantized) {
    spec.scale = 1.0 / 128;
    spec.zero_point = type.least == 0 ? 128 : 0;
  }
  if (is_sparse(topk.layout)) spec.nnz = default_nnz(topk.shape);
  return spec;
}

Topk varied_topk(const Topk& base, Random& random) {
  using enum Dtype;
  Topk topk;
  topk.shape.assign(random.one_in(2) ? base.shape.size() : random.pick<std::size_t>({0, 1, 1, 2, 2, 2, 3, 3, 4, 5}), 1);
  topk.dim = random.one_in(2) ? -1 : random.between(0, topk.rank() - 1);
  std::int64_t room = element_budget(element_count(base.shape));
  for (std::size_t i = 0; i < topk.shape.size(); ++i) {
    std::int64_t& size = topk.shape[(topk.axis() + i) % topk.shape.size()];
    const std::int64_t usual =
        i == 0 ? base.length() : element_count(base.shape) / std::max<std::int64_t>(base.length(), 1);
    size = edge_size(random, usual, random.one_in(4) ? 0 : 1, room);
    room /= std::max<std::int64_t>(size, 1);
  }
  // The CPU kernel changes from partial_sort to nth_element where 64 k passes the length.
  const std::int64_t length = topk.length();
  topk.k = std::clamp(random.pick({length, length - 1, length / 64, length / 64 + 1,
                                   edge_size(random, base.k, 0, length), edge_size(random, base.k, 0, length)}),
                      std::int64_t{0}, length);
  if (topk.shape.empty()) topk.k = 1;  // a 0-d result has one element whatever k is, so k = 0 has no right answer
  topk.dtype = random.pick({base.dtype, base.dtype, f32, f64, f16, bf16, i64, i32, i16, i8, u8, qu8, qi8});
  topk.layout = any_dense_layout(random, topk.shape.size());
  topk.values = static_cast<TopkValues>(random.index(topk_values_names().size()));
  if (topk.values == TopkValues::nan && holds_integers(topk.dtype)) topk.values = TopkValues::random;
  topk.smallest = random.one_in(2);
  topk.unsorted = random.one_in(3);
  return topk;
}

std::vector<Topk> smaller_topks(const Topk& topk) {
  Edits edits(topk);
  for (std::size_t d = 0; d < topk.shape.size(); ++d) {
    for (const std::int64_t size : steps_down(topk.shape[d], 1)) {
      edits.add([&](Topk& copy) {
        copy.shape[d] = size;
        copy.k = std::min(copy.k, copy.length());
      });
    }
    if (topk.shape[d] != 1 || d == topk.axis()) continue;
    edits.add([&](Topk& copy) {
      copy.dim = static_cast<std::int64_t>(topk.axis()) - (d < topk.axis() ? 1 : 0);
      copy.shape.erase(copy.shape.begin() + static_cast<std::ptrdiff_t>(d));
    });
  }
  for (const std::int64_t k : steps_down(topk.k, 1)) edits.add([&](Topk& copy) { copy.k = k; });
  edits.add([](Topk& copy) { copy.layout = Layout::contiguous; });
  edits.add([](Topk& copy) { copy.dtype = Dtype::f32; });
  edits.add([](Topk& copy) { copy.values = TopkValues::random; });
  edits.add([](Topk& copy) { copy.dim = -1; });
  edits.add([](Topk& copy) { copy.smallest = false; });
  edits.add([](Topk& copy) { copy.unsorted = false; });
  return edits.all();
}

/// The smallest shape that reaches pytorch#93095: its blocks no longer fit one row of the grid.
const Topk& surplus_blocks() {
  static const Topk topk{{65536, 400}, 4};
  return topk;
}

/// Both sides of each switch between the CUDA kernels of LibTorch 1.13 to 2.13.
std::vector<Topk> gpu_thresholds() {
  // The multi-block kernel starts at a row length that depends on the rows. These are the first and last of each band,
  // then those of builds for CUDA before 11.6, which also sort few long rows whole.
  const std::vector<Shape> switches{{1, 20000},   {20, 20000}, {21, 10000},  {40, 10000}, {41, 8000},
                                    {80, 8000},   {81, 5000},  {199, 5000},  {200, 3000}, {799, 3000},
                                    {800, 800},   {4000, 800}, {4001, 400},  {400, 5000}, {401, 1000},
                                    {3999, 1000}, {4000, 300}, {10, 100000}, {11, 100000}};
  std::vector<Topk> all{{{65535, 400}, 4}, surplus_blocks()};
  for (const Shape& shape : switches) all.insert(all.end(), {{{shape[0], shape[1] - 1}, 4}, {shape, 4}});
  for (const std::int64_t length : {32, 33, 1024, 1025})
    all.push_back({{3, length}, 4});  // threads of the single block
  for (const std::int64_t k : {0, 32, 33, 128, 129, 4096, 4097})
    all.push_back({{2, 5000}, k});  // how the result is sorted
  for (const std::int64_t length : {65535, 65537})
    all.push_back({{32768, length}, 1, -1, Dtype::u8});  // 64-bit indexing
  return all;
}

Case describe(const Topk& topk) {
  const std::string shape = format_shape(topk.shape);
  const std::string& values = topk_values_names().at(static_cast<std::size_t>(topk.values));
  Case planned{{.title = fmt::format("{} {}, k={}", name_of(topk.dtype), shape, topk.k),
                .words = {"--shape", shape, "--k", std::to_string(topk.k)},
                .params = {{"op", "aten::topk"},
                           {"shape", topk.shape},
                           {"k", topk.k},
                           {"dim", topk.dim},
                           {"dtype", name_of(topk.dtype)},
                           {"layout", name_of(topk.layout)},
                           {"values", values},
                           {"largest", !topk.smallest},
                           {"sorted", !topk.unsorted}}}};
  if (topk.dim != -1) add_option(planned, {"--dim", std::to_string(topk.dim)}, fmt::format("dim {}", topk.dim));
  if (topk.dtype != Dtype::f32) add_option(planned, {"--dtype", name_of(topk.dtype)}, "");
  if (topk.layout != Layout::contiguous) add_option(planned, {"--layout", name_of(topk.layout)}, name_of(topk.layout));
  if (topk.values != TopkValues::random) add_option(planned, {"--values", values}, values);
  if (topk.smallest) add_option(planned, {"--smallest"}, "smallest");
  if (topk.unsorted) add_option(planned, {"--unsorted"}, "unsorted");
  return planned;
}

Case make_case(const Topk& topk, Origin origin, const Catalog& catalog, const Settings& settings) {
  Case planned = describe(topk);
  planned.rules.origin = origin;
  planned.rules.known_valid = true;
  if (const std::string why = why_invalid(topk); !why.empty()) {
    planned.work = Trouble{Obstacle::misuse, why};
    return planned;
  }
  const TensorSpec input = input_of(topk);
  const auto outputs =
      static_cast<std::uint64_t>(element_count(topk.shape) / std::max<std::int64_t>(topk.length(), 1) * topk.k);
  planned.launch.memory_bytes = saturating_add(storage_bytes(input), outputs * (info(topk.dtype).bytes + 8));
  planned.work = preset_work([&] {
    validate(input);
    const Call call = call_by_names(find_schema(catalog, "aten::topk"), {{"self", tensor_value(input)},
                                                                         {"k", integer_value(topk.k)},
                                                                         {"dim", integer_value(topk.dim)},
                                                                         {"largest", boolean_value(!topk.smallest)},
                                                                         {"sorted", boolean_value(!topk.unsorted)}});
    OperatorRequest request = operator_request({call}, settings);
    request.topk = TopkCheck{topk.k, topk.dim, !topk.smallest, !topk.unsorted};
    return request;
  });
  if (settings.on_nvidia()) {
    planned.family.thresholds = [catalog, &settings] {
      std::vector<Case> cases;
      for (const Topk& other : gpu_thresholds())
        cases.push_back(make_case(other, Origin::variation, catalog, settings));
      return cases;
    };
  }
  add_family(planned, topk, varied_topk, smaller_topks, [catalog, &settings](const Topk& other) {
    return make_case(other, Origin::variation, catalog, settings);
  });
  return planned;
}

/// Both CPU algorithms, both ends of k, ties and special values, and more rows than a 16-bit grid has blocks.
std::vector<Topk> default_topks() {
  using enum TopkValues;
  return {{{8, 64}, 4},
          {{3, 4099}, 7},
          {{65537, 3}, 2},
          {{5, 33}, 33, -1, Dtype::f64, Layout::transposed, descending},
          {{17, 9}, 5, 0, Dtype::f32, Layout::strided, nan},
          {{4, 257}, 3, -1, Dtype::bf16, Layout::offset, inf, true},
          {{2, 3, 65}, 8, -1, Dtype::i64, Layout::contiguous, equal, false, true},
          {{6, 31}, 0, -1, Dtype::u8}};
}

}  // namespace

const Words& topk_values_names() {
  static const Words names{"random", "equal", "ascending", "descending", "nan", "inf"};
  return names;
}

std::vector<Case> plan_topk(const TopkOptions& options, const Catalog& catalog, const Settings& settings) {
  std::vector<Case> cases;
  if (options == TopkOptions{}) {
    for (const Topk& topk : default_topks()) cases.push_back(make_case(topk, Origin::default_set, catalog, settings));
    if (settings.on_nvidia()) cases.push_back(make_case(surplus_blocks(), Origin::default_set, catalog, settings));
    return cases;
  }
  limit_cases(
      {options.shapes.size(), options.ks.size(), options.dtypes.size(), options.layouts.size(), options.values.size()});
  std::vector<Topk> all{
      {.k = -1, .dim = options.dim.value_or(-1), .smallest = options.smallest, .unsorted = options.unsorted}};
  multiply(all, &Topk::shape, options.shapes);
  multiply(all, &Topk::k, options.ks);
  multiply(all, &Topk::dtype, options.dtypes);
  multiply(all, &Topk::layout, options.layouts);
  multiply(all, &Topk::values, options.values);
  for (Topk& topk : all) {
    if (options.shapes.empty()) {
      topk.shape = topk.layout == Layout::channels_last ? Shape{2, 3, 4, 64} : Shape{8, 64};
      if (topk.has_dim()) topk.shape[topk.axis()] = std::max(topk.length(), topk.k);
      validate_shape(topk.shape);
    }
    if (topk.k < 0) topk.k = std::min<std::int64_t>(4, topk.length());
    cases.push_back(make_case(topk, Origin::user, catalog, settings));
  }
  require_a_runnable_case(cases);
  return cases;
}

}  // namespace memprobe
