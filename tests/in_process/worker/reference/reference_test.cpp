#include <gmock/gmock.h>

#include <cmath>

#include "common/tensor/shape.h"
#include "in_process/worker/reference/roi_align.h"
#include "in_process/worker/reference/topk.h"

namespace memprobe {
namespace {

using Floats = std::vector<float>;
using testing::HasSubstr;

template <typename T>
TensorView view(Dtype dtype, const std::vector<T>& values, const Shape& shape) {
  return {dtype, reinterpret_cast<const std::byte*>(values.data()), shape,
          geometry_of(shape, Layout::contiguous).strides};
}

std::string what(const std::optional<Mismatch>& mismatch) { return mismatch ? mismatch->what : ""; }

std::string judge_topk(const Floats& input, const Floats& values, const Shape& indices, bool largest = true,
                       bool sorted = true) {
  return what(check_topk({std::ssize(values), -1, largest, sorted}, view(Dtype::f32, input, {std::ssize(input)}),
                         view(Dtype::f32, values, {std::ssize(values)}),
                         view(Dtype::i64, indices, {std::ssize(indices)})));
}

TEST(Topk, AnyOrderOfTiesPasses) {
  for (const Shape& indices : std::vector<Shape>{{1, 0}, {1, 2}, {1, 3}})
    EXPECT_EQ(judge_topk({5, 9, 5, 5}, {9, 5}, indices), "");
  EXPECT_EQ(judge_topk({5, 9, 1}, {5, 9}, {0, 1}, true, false), "");
}

TEST(Topk, EachWayOfBeingWrongIsNamed) {
  const Floats input{5, 9, 5, 1};
  EXPECT_THAT(judge_topk(input, {9, 5}, {1, 4}), HasSubstr("outside 0..3"));
  EXPECT_THAT(judge_topk(input, {9, 5}, {1, -1}), HasSubstr("outside"));
  EXPECT_THAT(judge_topk(input, {9, 5, 5}, {1, 0, 0}), HasSubstr("repeat"));
  EXPECT_THAT(judge_topk(input, {9, 5}, {1, 3}), HasSubstr("points at 1"));
  EXPECT_THAT(judge_topk(input, {5, 9}, {0, 1}), HasSubstr("out of order"));
  EXPECT_THAT(judge_topk(input, {5, 5}, {0, 2}), HasSubstr("9 at index 1 was left out"));
  EXPECT_THAT(judge_topk(input, {9}, {1, 0}), HasSubstr("indices is i64 2 instead of i64 1"));
}

TEST(Topk, NanRanksAboveInfinity) {
  const Floats input{1, NAN, INFINITY};
  EXPECT_EQ(judge_topk(input, {NAN, INFINITY}, {1, 2}), "");
  EXPECT_EQ(judge_topk(input, {1, INFINITY}, {0, 2}, false), "");
  EXPECT_NE(judge_topk(input, {INFINITY, NAN}, {2, 1}), "");
  EXPECT_NE(judge_topk(input, {INFINITY}, {2}), "");
  EXPECT_NE(judge_topk(input, {1, NAN}, {0, 1}, false), "");
}

TEST(Topk, LargeIntegersAreComparedExactlyAlongAnyDimension) {
  const Shape input{INT64_MAX - 1, 0, INT64_MAX, 1};
  const auto judge = [&](const Shape& values, const Shape& indices) {
    return what(check_topk({1, 0}, view(Dtype::i64, input, {2, 2}), view(Dtype::i64, values, {1, 2}),
                           view(Dtype::i64, indices, {1, 2})));
  };
  EXPECT_EQ(judge({INT64_MAX, 1}, {1, 1}), "");
  EXPECT_NE(judge({INT64_MAX - 1, 1}, {0, 1}), "");
}

/// One box pooled to one bin, on a 1 x `image.size()` image.
std::string judge_row(const Floats& image, float x1, float x2, float output, std::int64_t ratio) {
  const Shape shape{1, 1, 1, std::ssize(image)};
  return what(check_roi_align({shape, 1, 1, 1, ratio}, view(Dtype::f32, image, shape),
                              view(Dtype::f32, Floats{0, x1, 0, x2, 1}, {1, 5}),
                              view(Dtype::f32, Floats{output}, {1, 1, 1, 1})));
}

TEST(RoiAlign, ABinIsTheMeanOfItsBilinearSamples) {
  const Floats image{0, 8, 2, 4};
  EXPECT_EQ(judge_row(image, 0, 2, 8, 1), "");      // one sample, at 1
  EXPECT_EQ(judge_row(image, 0, 2, 4.5F, -1), "");  // two, at 0.5 and 1.5
  EXPECT_EQ(judge_row(image, 3, 5, 2, 2), "");      // one clamped to the last pixel, one off the image
  EXPECT_THAT(judge_row(image, 0, 2, 4.501F, -1), HasSubstr("the reference is 4.5"));
  EXPECT_NE(judge_row(image, 0, 2, NAN, -1), "");
}

TEST(RoiAlign, EitherSampleCountPassesOnlyWhereRoundingDecidesIt) {
  const Floats image{0, 8, 0, 0};
  // 2.1f - 0.1f is 2 give or take a rounding, so two samples (mean 4) and three (mean 4.178) are both right.
  EXPECT_EQ(judge_row(image, 0.1F, 2.1F, 4, -1), "");
  EXPECT_EQ(judge_row(image, 0.1F, 2.1F, 4.177777F, -1), "");
  EXPECT_NE(judge_row(image, 0.1F, 2.1F, 6, -1), "");
  EXPECT_NE(judge_row(image, 0, 2, 4.4444F, -1), "") << "a whole-numbered box has exactly two";
}

TEST(RoiAlign, TheGradientSpreadsWithTheSameWeights) {
  const auto judge = [](const Floats& gradient) {
    return what(check_roi_align(
        {.input_shape = {1, 1, 1, 3}, .pooled_height = 1, .pooled_width = 1, .sampling_ratio = 2, .backward = true},
        view(Dtype::f32, Floats{8}, {1, 1, 1, 1}), view(Dtype::f32, Floats{0, 0, 0, 2, 1}, {1, 5}),
        view(Dtype::f32, gradient, {1, 1, 1, 3})));
  };
  EXPECT_EQ(judge({2, 4, 2}), "");
  EXPECT_THAT(judge({2, 4, 2.01F}), HasSubstr("output[0,0,0,2]"));
}

TEST(RoiAlign, QuantizedOutputIsWithinHalfALevel) {
  using Bytes = std::vector<std::uint8_t>;
  const auto judge = [](std::uint8_t output) {
    return what(check_roi_align({.input_shape = {1, 1, 1, 2},
                                 .pooled_height = 1,
                                 .pooled_width = 1,
                                 .sampling_ratio = 1,
                                 .input_zero_point = 100,
                                 .box_scale = 0.5},
                                view(Dtype::u8, Bytes{110, 120}, {1, 1, 1, 2}),
                                view(Dtype::u8, Bytes{0, 0, 0, 2, 2}, {1, 5}),
                                view(Dtype::u8, Bytes{output}, {1, 1, 1, 1})));
  };
  EXPECT_EQ(judge(115), "");
  EXPECT_NE(judge(116), "");
}

}  // namespace
}  // namespace memprobe
