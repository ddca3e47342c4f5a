// Tensor data, the wire, and the trend of a series.

#include <gmock/gmock.h>

#include <set>

#include "common/base/errors.h"
#include "common/base/growth.h"
#include "common/base/random.h"
#include "common/protocol/wire.h"
#include "common/tensor/elements.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_data.h"
#include "common/tensor/tensor_literal.h"

namespace memprobe {
namespace {

using testing::ElementsAre;

std::vector<double> values_of(const TensorSpec& spec, std::uint64_t seed = 0) {
  std::vector<std::byte> storage(storage_bytes(spec));
  fill_dense(spec, seed, {}, storage.data());
  const Geometry geometry = geometry_of(spec);
  return load_all({spec.dtype, storage.data() + static_cast<std::size_t>(geometry.offset) * info(spec.dtype).bytes,
                   geometry.sizes, geometry.strides});
}

std::vector<double> values_of(const std::string& literal, std::uint64_t seed = 0) {
  return values_of(parse_tensor(literal), seed);
}

TEST(TensorData, TheSeedDecidesTheValuesAndTheLayoutDoesNot) {
  const auto plain = values_of("f32:2x3x4x300", 7);
  EXPECT_NE(plain, values_of("f32:2x3x4x300", 8));
  for (const char* layout : {"transposed", "strided", "offset", "channels_last"}) {
    EXPECT_EQ(values_of(std::string("f32:2x3x4x300:") + layout, 7), plain) << layout;
  }
  EXPECT_THAT(values_of("i32:2x2:expanded=1,2"), ElementsAre(1, 2, 1, 2));
}

TEST(TensorData, RealsAreTheTop53BitsOfSplitMix64OnEveryCpu) {
  EXPECT_EQ(random_at(0, 0), 0xe220a8397b1dcdafU);
  const auto values = values_of("f64:2000=0..1", 5);
  for (std::size_t i = 0; i < values.size(); ++i)
    ASSERT_EQ(values[i], static_cast<double>(random_at(5, i) >> 11U) * 0x1p-53);
}

TEST(TensorData, SharesAddUpToTheWhole) {
  for (const char* literal : {"f32:5000", "c64:7x900:transposed", "i64:1000x3:strided=1..9", "f32:scalar"}) {
    const TensorSpec spec = parse_tensor(literal);
    std::vector<std::byte> whole(storage_bytes(spec));
    std::vector<std::byte> shared(whole.size());
    fill_dense(spec, 1, {}, whole.data());
    for (const int index : {2, 0, 1}) fill_dense(spec, 1, {}, shared.data(), {index, 3});
    EXPECT_EQ(shared, whole) << literal;
  }
}

TEST(TensorData, StorageEndsWithTheLastElement) {
  EXPECT_EQ(storage_bytes(parse_tensor("f32:2x3:strided")), 11U * 4);
  EXPECT_EQ(storage_bytes(parse_tensor("f32:2x3:offset")), 7U * 4);
  EXPECT_EQ(storage_bytes(parse_tensor("f32:0x3:offset")), 0U);
}

TEST(TensorData, RangesAreClosedAndQuantizedValuesAreRealOnes) {
  const auto values = values_of("i64:1000=-1..2");
  EXPECT_THAT(std::set(values.begin(), values.end()), ElementsAre(-1, 0, 1, 2));
  EXPECT_THAT(values_of("qu8:3:scale0.5:zero3=2,-100,1000"), ElementsAre(7, 0, 255));
  EXPECT_THAT(values_of("u8:3=descending"), ElementsAre(2, 1, 0));
  EXPECT_TRUE(std::isnan(values_of("f16:1=some-nan")[0]));
}

TEST(TensorData, SparseIndicesAreSortedAndDistinctUnlessUncoalesced) {
  const auto full = sparse_pieces(parse_tensor("f32:2x2:csr:nnz4"), 0);
  EXPECT_THAT(values_of(full[0]), ElementsAre(0, 2, 4));
  EXPECT_THAT(values_of(full[1]), ElementsAre(0, 1, 0, 1));
  const auto repeated = values_of(sparse_pieces(parse_tensor("f32:1000:sparse:nnz5:uncoalesced"), 0)[0]);
  EXPECT_EQ(repeated.front(), repeated.back());
}

TEST(Elements, EveryHalfSurvivesTheTripThroughADouble) {
  for (std::uint32_t bits = 0; bits <= UINT16_MAX; ++bits) {
    Half half;
    half.bits = static_cast<std::uint16_t>(bits);
    const auto wide = static_cast<double>(half);
    ASSERT_TRUE(std::isnan(wide) ? (bits & 0x7fffU) > 0x7c00 : Half(wide).bits == bits) << bits;
  }
  EXPECT_EQ(Half(1.0).bits, 0x3c00);
  EXPECT_EQ(rounded_to(Dtype::f16, 2049), 2048);
  EXPECT_EQ(rounded_to(Dtype::f16, 2051), 2052);
  EXPECT_EQ(rounded_to(Dtype::bf16, 257), 256);
}

TEST(Elements, EveryFloat8SurvivesTheTripAndHasItsFormatsLargestValue) {
  for (const auto& [dtype, largest] : {std::pair{Dtype::f8e4m3fn, 448.0},
                                       {Dtype::f8e4m3fnuz, 240},
                                       {Dtype::f8e5m2, INFINITY},
                                       {Dtype::f8e5m2fnuz, 57344},
                                       {Dtype::f8e8m0fnu, 0x1p127}}) {
    for (unsigned bits = 0; bits < 256; ++bits) {
      const double value = float8_value(dtype, static_cast<std::uint8_t>(bits));
      EXPECT_TRUE(std::isnan(value) || float8_bits(dtype, value) == bits) << name_of(dtype) << " " << bits;
    }
    EXPECT_EQ(rounded_to(dtype, INFINITY), largest);
    EXPECT_TRUE(std::isnan(rounded_to(dtype, NAN)));
  }
  EXPECT_THAT(values_of("f8e4m3fn:4=17,19,0.001,-0.0009"), ElementsAre(16, 20, 0x1p-9, 0));
}

TEST(Wire, CarriesNanAndBytesThatAreNotUtf8) {
  TensorSpec spec = parse_tensor("f32:2=nan,3");
  spec.file.path = "\xff\xfe";
  const Request sent = OperatorRequest{
      .program = {.calls = {{{}, {{.kind = Value::Kind::tensor, .tensor = spec}}}}, .seed = UINT64_MAX}};
  const Program program = std::get<OperatorRequest>(decode_request(encode(sent))).program;
  EXPECT_EQ(format_tensor(program.calls[0].values[0].tensor), "f32:2=nan,3");
  EXPECT_EQ(program.calls[0].values[0].tensor.file.path, spec.file.path);
  EXPECT_EQ(program.seed, UINT64_MAX);
  EXPECT_THROW(decode_request(encode(sent).substr(0, 9)), CannotCheck);
}

Growth growth_after(std::int64_t calls, const std::function<std::int64_t(std::int64_t)>& level, double tolerance = 0) {
  SeriesRecorder recorder;
  for (std::int64_t call = 1; call <= calls; ++call) recorder.add(level(call));
  return growth_of(recorder.series(), tolerance);
}

TEST(Growth, ASteadyLeakHasItsExactRateWhateverTheWarmUpKept) {
  for (const std::int64_t calls : {8, 1000, 4765, 100'000}) {
    const Growth growth = growth_after(calls, [](std::int64_t call) { return 100'000 + 8 * call; });
    EXPECT_EQ(growth.trend, Trend::growing);
    EXPECT_EQ(growth.per_call, 8);
  }
}

TEST(Growth, RareLeaksAndDoublingVectorsGrowAtEveryLength) {
  for (std::int64_t calls = 4096; calls < 9000; calls += 331) {
    EXPECT_EQ(growth_after(calls, [](std::int64_t call) { return call / 500 * 64; }).trend, Trend::growing) << calls;
    const auto capacity = [](std::int64_t call) {
      return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(call) + 3));
    };
    EXPECT_NE(growth_after(calls, capacity).trend, Trend::level) << calls;
  }
}

TEST(Growth, CachesSawteethAndNoiseAreNoLeaks) {
  const auto cache = [](std::int64_t call) { return 100 * std::min<std::int64_t>(call, 1200); };
  EXPECT_EQ(growth_after(4096, cache).trend, Trend::level);
  EXPECT_EQ(growth_after(4096, cache).held, 120'000);
  EXPECT_EQ(growth_after(1500, cache).trend, Trend::unclear);
  EXPECT_EQ(growth_after(4096, [](std::int64_t call) { return call % 300; }).trend, Trend::level);
  EXPECT_EQ(growth_after(4096, [](std::int64_t call) { return call > 3000 ? 1 << 20 : 0; }).trend, Trend::unclear);
}

TEST(Growth, ARateWithinTheToleranceIsLevel) {
  const auto leak = [](std::int64_t call) { return 8 * call; };
  EXPECT_EQ(growth_after(1000, leak, 8).trend, Trend::level);
  EXPECT_EQ(growth_after(1000, leak, 7.9).trend, Trend::growing);
}

}  // namespace
}  // namespace memprobe
