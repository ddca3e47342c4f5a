#include "supervisor/probes/leak/leak.h"

#include <fmt/format.h>

#include "common/base/errors.h"
#include "common/base/names.h"
#include "common/base/numbers.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_data.h"
#include "common/tensor/tensor_literal.h"
#include "supervisor/explore/edges.h"
#include "supervisor/probes/preset.h"

namespace memprobe {
namespace {

constexpr std::uint64_t kDefaultIterations = 1000;
constexpr double kDefaultBudgetSeconds = 2;

/// How long to loop, whatever is called.
struct Loop {
  std::optional<std::uint64_t> iterations;
  std::optional<std::uint64_t> tolerance_bytes;
  const Settings& settings;

  [[nodiscard]] LeakRequest request(std::vector<Call> calls) const {
    return {.program = {std::move(calls), settings.seed, settings.max_memory_bytes},
            .iterations = iterations.value_or(kDefaultIterations),
            .tolerance_bytes = tolerance_bytes.value_or(0),
            .budget_seconds = iterations ? 0 : kDefaultBudgetSeconds,
            .limit_seconds = settings.timeout_seconds.value_or(0)};
  }

  void describe(Case& planned) const {
    planned.label.params["iterations"] = iterations.value_or(kDefaultIterations);
    planned.label.params["tolerance_bytes"] = tolerance_bytes.value_or(0);
    if (iterations) add_option(planned, {"--iterations", std::to_string(*iterations)}, "");
    if (tolerance_bytes) add_option(planned, {"--tolerance", format_size(*tolerance_bytes)}, "");
  }
};

struct SparseAdd {
  Shape shape{16, 16};
  std::int64_t nnz = 8;
  Dtype dtype = Dtype::f32;
  Layout layout = Layout::contiguous;
  std::int64_t alpha = 1;
  bool uncoalesced = false;
  bool in_place = false;

  bool operator==(const SparseAdd&) const = default;
};

/// Why these options make no sense together; empty when they do.
std::string why_invalid(const SparseAdd& add) {
  const std::int64_t room = element_count(add.shape);
  const std::string shape = format_shape(add.shape);
  if (add.nnz > room && (!add.uncoalesced || room == 0))
    return fmt::format("--nnz {} is more than the {} elements of {}", add.nnz, room, shape);
  if (info(add.dtype).category == Category::quantized)
    return fmt::format("--dtype {} cannot be sparse", name_of(add.dtype));
  if (!layout_fits(add.layout, add.shape.size()))
    return fmt::format("--layout {} does not fit the rank of {}", name_of(add.layout), shape);
  if (add.in_place && add.layout == Layout::expanded) return "--in-place cannot write to --layout expanded";
  return "";
}

SparseAdd varied_add(const SparseAdd& base, Random& random) {
  using enum Dtype;
  SparseAdd add{.shape = Shape(random.pick<std::size_t>({std::max<std::size_t>(base.shape.size(), 1), 1, 2, 3, 4}))};
  std::int64_t room = element_budget(element_count(base.shape));
  for (std::int64_t& size : add.shape) {
    size = edge_size(random, base.shape.empty() ? 1 : base.shape[0], random.one_in(4) ? 0 : 1, room);
    room /= std::max<std::int64_t>(size, 1);
  }
  add.nnz = edge_size(random, base.nnz, 0, std::min(element_count(add.shape), 2 * base.nnz + 1));
  add.dtype = random.pick({base.dtype, f32, f64, bf16, i64, i32, u8, c64});
  add.layout = any_dense_layout(random, add.shape.size());
  add.alpha = random.pick<std::int64_t>({1, 1, 2, 0});
  add.uncoalesced = random.one_in(2);
  add.in_place = add.layout != Layout::expanded && random.one_in(2);
  return add;
}

std::vector<SparseAdd> smaller_adds(const SparseAdd& add) {
  Edits edits(add);
  for (const std::int64_t nnz : steps_down(add.nnz, 1)) edits.add([&](SparseAdd& copy) { copy.nnz = nnz; });
  for (std::size_t d = 0; d < add.shape.size(); ++d) {
    for (const std::int64_t size : steps_down(add.shape[d], 1))
      edits.add([&](SparseAdd& copy) { copy.shape[d] = size; });
  }
  edits.add([](SparseAdd& copy) { copy.dtype = Dtype::f32; });
  edits.add([](SparseAdd& copy) { copy.layout = Layout::contiguous; });
  edits.add([](SparseAdd& copy) { copy.alpha = 1; });
  edits.add([](SparseAdd& copy) { copy.uncoalesced = false; });
  edits.add([](SparseAdd& copy) { copy.in_place = false; });
  return edits.all();
}

Case make_case(const SparseAdd& add, Origin origin, const Catalog& catalog, const Loop& loop) {
  const std::string op = add.in_place ? "aten::add_.Tensor" : "aten::add.Tensor";
  Case planned{.label = {.title = fmt::format("dense {} sparse, {} {}, nnz {}", add.in_place ? "+=" : "+",
                                              name_of(add.dtype), format_shape(add.shape), add.nnz),
                         .words = {"--shape", format_shape(add.shape), "--nnz", std::to_string(add.nnz)},
                         .params = {{"op", op},
                                    {"shape", add.shape},
                                    {"nnz", add.nnz},
                                    {"dtype", name_of(add.dtype)},
                                    {"layout", name_of(add.layout)},
                                    {"alpha", add.alpha},
                                    {"coalesced", !add.uncoalesced},
                                    {"in_place", add.in_place}}},
               .rules = {.origin = origin, .known_valid = true}};
  if (add.dtype != Dtype::f32) add_option(planned, {"--dtype", name_of(add.dtype)}, "");
  if (add.layout != Layout::contiguous) add_option(planned, {"--layout", name_of(add.layout)}, name_of(add.layout));
  if (add.alpha != 1) add_option(planned, {"--alpha", std::to_string(add.alpha)}, fmt::format("alpha {}", add.alpha));
  if (add.uncoalesced) add_option(planned, {"--uncoalesced"}, "uncoalesced");
  if (add.in_place) add_option(planned, {"--in-place"}, "");
  loop.describe(planned);
  if (const std::string why = why_invalid(add); !why.empty()) {
    planned.work = Trouble{Obstacle::misuse, why};
    return planned;
  }
  const TensorSpec dense{
      .dtype = add.dtype, .shape = add.shape, .layout = add.layout, .nnz = is_sparse(add.layout) ? add.nnz : 0};
  const TensorSpec sparse{
      .dtype = add.dtype, .shape = add.shape, .layout = Layout::sparse, .nnz = add.nnz, .coalesced = !add.uncoalesced};
  planned.launch.memory_bytes =
      saturating_add(saturating_multiply(storage_bytes(dense), add.in_place ? 1 : 2), storage_bytes(sparse));
  planned.work = preset_work([&] {
    validate(dense);
    validate(sparse);
    return loop.request({call_by_names(
        find_schema(catalog, op),
        {{"self", tensor_value(dense)}, {"other", tensor_value(sparse)}, {"alpha", integer_value(add.alpha)}})});
  });
  add_family(planned, add, varied_add, smaller_adds,
             [catalog, loop](const SparseAdd& other) { return make_case(other, Origin::variation, catalog, loop); });
  return planned;
}

Case plan_user_calls(const LeakOptions& options, const Catalog& catalog, const Loop& loop) {
  if (options != LeakOptions{.iterations = options.iterations,
                             .tolerance_bytes = options.tolerance_bytes,
                             .steps = options.steps}) {
    throw UsageError(
        "--shape, --nnz, --dtype, --layout, --alpha, --uncoalesced and --in-place describe the default addition; with "
        "an OP, write its arguments instead");
  }
  return plan_steps(options.steps, catalog, loop.settings, [loop](const std::vector<Call>& calls) {
    Case planned = describe_calls(calls);
    loop.describe(planned);
    planned.work = loop.request(calls);
    return planned;
  });
}

}  // namespace

std::vector<Case> plan_leak(const LeakOptions& options, const Catalog& catalog, const Settings& settings) {
  const Loop loop{options.iterations, options.tolerance_bytes, settings};
  if (!options.steps.empty()) return {plan_user_calls(options, catalog, loop)};

  limit_cases({options.shapes.size(), options.dtypes.size(), options.layouts.size()});
  std::vector<SparseAdd> all{
      {.alpha = options.alpha.value_or(1), .uncoalesced = options.uncoalesced, .in_place = options.in_place}};
  multiply(all, &SparseAdd::shape, options.shapes);
  multiply(all, &SparseAdd::dtype, options.dtypes);
  multiply(all, &SparseAdd::layout, options.layouts);
  const bool bare = options == LeakOptions{};
  if (bare) {
    multiply(all, &SparseAdd::in_place, {false, true});
    multiply(all, &SparseAdd::layout, {Layout::contiguous, Layout::transposed});
    multiply(all, &SparseAdd::uncoalesced, {false, true});
    multiply(all, &SparseAdd::alpha, {1, 2});
  }
  std::vector<Case> cases;
  for (SparseAdd& add : all) {
    if (options.shapes.empty()) {
      while (element_count(add.shape) < options.nnz.value_or(0)) add.shape = {2 * add.shape[0], 2 * add.shape[1]};
    }
    add.nnz = options.nnz.value_or(std::min(add.nnz, element_count(add.shape)));
    cases.push_back(make_case(add, bare ? Origin::default_set : Origin::user, catalog, loop));
  }
  // Few back ends have sparse tensors, and all have this.
  if (bare && settings.on_back_end())
    cases.push_back(plan_user_calls({.steps = {{"aten::add.Tensor", "f32:16x16", "f32:16x16"}}}, catalog, loop));
  require_a_runnable_case(cases);
  return cases;
}

}  // namespace memprobe
