// Whatever memprobe prints in an `again` line must read back as the same value.

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cmath>

#include "common/base/names.h"
#include "common/base/plan_text.h"
#include "common/tensor/batch_literal.h"
#include "common/tensor/bind.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_data.h"
#include "common/tensor/tensor_literal.h"

namespace memprobe {
namespace {

std::int64_t any_from(std::int64_t least, std::int64_t most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, most + 1));
}

template <typename Items>
auto any_of(const Items& items) {
  return items.at(static_cast<std::size_t>(any_from(0, std::ssize(items) - 1)));
}

double any_real() {
  const double scaled =
      std::ldexp(static_cast<double>(any_from(-(1LL << 53), 1LL << 53)), static_cast<int>(any_from(-1100, 900)));
  return any_of(std::vector<double>{scaled, scaled, 2, 0.1, INFINITY, -INFINITY});
}

Number any_element(Dtype dtype) {
  const DtypeInfo& type = info(dtype);
  if (holds_integers(dtype) && type.category != Category::quantized)
    return Number::of_integer(any_of(Shape{type.least, type.most, 0, 1}));
  return {any_real(), type.category == Category::complex ? any_real() : 0};
}

TensorSpec any_tensor() {
  TensorSpec spec{.dtype = parse_dtype(any_of(dtype_names())),
                  .shape = Shape(static_cast<std::size_t>(any_from(0, 5)))};
  for (std::int64_t& size : spec.shape) size = any_of(Shape{0, 1, 1, 2, 2, 3});
  const bool quantized = info(spec.dtype).category == Category::quantized;
  const Layout layout = parse_layout(any_of(layout_names()));
  if (layout_fits(layout, spec.shape.size()) && !(quantized && is_sparse(layout))) spec.layout = layout;
  for (std::size_t d = 0; layout == Layout::contiguous && d < spec.shape.size(); ++d)
    spec.strides.push_back(any_from(0, 9));
  if (!is_sparse(spec.layout)) spec.offset_bytes = 48 * any_from(0, 2);
  if (is_sparse(spec.layout)) spec.nnz = any_from(0, element_count(spec.shape));
  if (spec.layout == Layout::sparse) spec.coalesced = any_from(0, 1) == 1;
  if (quantized) spec.scale = 1.0 / static_cast<double>(any_from(1, 1'000'000));
  if (quantized) spec.zero_point = any_from(0, 127);
  spec.fill =
      any_of(std::vector{Fill::random, Fill::range, Fill::values, Fill::values, Fill::ascending, Fill::some_inf});
  if (spec.fill == Fill::range) spec.values = {Number::of_integer(0), Number::of_integer(any_from(0, 1))};
  if (spec.fill == Fill::values)
    spec.values.resize(static_cast<std::size_t>(std::max<std::int64_t>(stored_count(spec), 1)));
  for (std::size_t i = 0; spec.fill == Fill::values && i < spec.values.size(); ++i)
    spec.values[i] = any_element(spec.dtype);
  return spec;
}

bool same_number(const Number& a, const Number& b) {
  return a.real == b.real && a.imag == b.imag && (!a.exact || a.exact == b.exact);
}

bool same_tensor(const TensorSpec& a, const TensorSpec& b) {
  const auto form = [](const TensorSpec& s) {
    return std::tie(s.dtype, s.shape, s.layout, s.fill, s.scale, s.zero_point, s.nnz, s.coalesced, s.strides,
                    s.offset_bytes);
  };
  return form(a) == form(b) && std::ranges::equal(a.values, b.values, same_number);
}

BatchNode any_batch(int depth) {
  const Words kinds{"tensor", "tensor", "str", "none", "list", "tuple", "dict", "namedtuple", "dataclass"};
  BatchNode node{kinds.at(static_cast<std::size_t>(any_from(0, depth == 0 ? 3 : 8)))};
  if (node.kind == "tensor") node.tensor = any_tensor();
  if (node.kind == "tensor" || node.kind == "str" || node.kind == "none") return node;
  for (std::int64_t i = 0, count = any_from(0, 3); i < count; ++i) {
    node.children.push_back(any_batch(depth - 1));
    if (node.kind != "list" && node.kind != "tuple")
      node.children.back().key = any_of(Words{"field", "id"}) + std::to_string(i);
  }
  return node;
}

bool same_batch(const BatchNode& a, const BatchNode& b) {
  return a.kind == b.kind && a.key == b.key && same_tensor(a.tensor, b.tensor) &&
         std::ranges::equal(a.children, b.children, same_batch);
}

TEST(PrintThenParse, Tensors) {
  EXPECT_TRUE(rc::check([] {
    const TensorSpec spec = any_tensor();
    RC_LOG(format_tensor(spec));
    RC_ASSERT(same_tensor(spec, parse_tensor(format_tensor(spec))));
  }));
}

TEST(PrintThenParse, Batches) {
  EXPECT_TRUE(rc::check([] {
    const BatchNode batch = any_batch(3);
    RC_LOG(format_batch(batch));
    RC_ASSERT(same_batch(batch, parse_batch(format_batch(batch))));
  }));
}

TEST(PrintThenParse, CallsThroughAPlan) {
  EXPECT_TRUE(rc::check([] {
    Call call{{"x::f", "", {{"tensors", "Tensor[]"}, {"alpha", "Scalar"}, {"mode", "str?"}}}};
    call.values = {
        {.kind = Value::Kind::list},
        {.kind = Value::Kind::real, .number = Number::of_real(any_real())},
        {.kind = Value::Kind::string, .text = any_of(Words{"", "none", "a=b", "it's", "[1", "%0", "x y", "#", "--k"})}};
    for (std::int64_t i = any_from(0, 3); i > 0; --i)
      call.values[0].items.push_back({.kind = Value::Kind::tensor, .tensor = any_tensor()});
    const std::string line = shell_command(format_calls({call}));
    RC_LOG(line);
    const Words words = parse_plan(line, "plan").at(0).words;
    const std::vector<Value> read = bind_call(call.schema, {words.begin() + 1, words.end()}).values;
    RC_ASSERT(std::ranges::equal(call.values[0].items, read[0].items, same_tensor, &Value::tensor, &Value::tensor));
    RC_ASSERT(read[1].kind == Value::Kind::real && same_number(call.values[1].number, read[1].number));
    RC_ASSERT(read[2].kind == Value::Kind::string && read[2].text == call.values[2].text);
  }));
}

}  // namespace
}  // namespace memprobe
