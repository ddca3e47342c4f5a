// What users type: sizes, lists, shapes, tensors, calls and batches.

#include <gmock/gmock.h>
#include <rapidcheck.h>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "common/tensor/batch_literal.h"
#include "common/tensor/bind.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_literal.h"

namespace memprobe {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

/// The message of the UsageError that `work` throws; empty when it throws none.
std::string refusal(const std::function<void()>& work) {
  try {
    work();
  } catch (const UsageError& error) {
    return error.what();
  }
  return "";
}

TEST(Sizes, UnitsArePowersOf1024InAnyCaseAndLeadingZerosMeanNothing) {
  for (const char* text : {"4096", "0x1000", "4k", "4KB", "4KiB", "4 kib", " 4K ", "4096B", "0.00390625M"}) {
    EXPECT_EQ(parse_size(text), 4096) << text;
  }
  EXPECT_EQ(parse_size("1.5G"), 1610612736);
  EXPECT_EQ(parse_size("010"), 10);
  EXPECT_EQ(parse_size("0x1E"), 30);
  EXPECT_EQ(parse_size("9223372036854775807"), INT64_MAX);
}

TEST(Sizes, NegativeFractionalAndOverflowingOnesAreRefused) {
  for (const char* text : {"-1", "1.5", "0.1k", "8E", "9223372036854775808", "99999999999999999999", "", "k", "4x",
                           "1.2.3", "1e3", "0x"}) {
    EXPECT_THAT(refusal([&] { parse_size(text); }), HasSubstr("whole number of bytes")) << text;
  }
}

TEST(Sizes, EveryPrintedSizeReadsBack) {
  EXPECT_TRUE(rc::check([](std::uint32_t mantissa, std::uint8_t shift) {
    const std::uint64_t bytes = std::uint64_t{mantissa} << (shift % 31U);
    return static_cast<std::uint64_t>(parse_size(format_size(bytes))) == bytes;
  }));
}

TEST(Lists, HoldRangesDropRepeatsAndHaveALimit) {
  EXPECT_THAT(parse_list("2, 4,1..3,1KiB", parse_size), ElementsAre(2, 4, 1, 3, 1024));
  EXPECT_THAT(refusal([] { parse_list("5..1", parse_size); }), HasSubstr("backwards"));
  EXPECT_THAT(refusal([] { parse_list("1..1E", parse_size); }), HasSubstr("at most"));
  EXPECT_NE(refusal([] { parse_list("1,,2", parse_size); }), "");
}

TEST(Shapes, HaveSeveralSpellingsAndABareCommaListIsOneShape) {
  for (const char* text : {"2x3", "2X3", "(2, 3)", "[2,3]", "2,3", "(2,3,)"}) {
    EXPECT_THAT(parse_shapes(text), ElementsAre(Shape{2, 3})) << text;
  }
  EXPECT_THAT(parse_shapes("0x3,(4,5),7,scalar"), ElementsAre(Shape{0, 3}, Shape{4, 5}, Shape{7}, Shape{}));
  for (const char* text : {"2x", "x", "-1x2", "2.5", "(2,3", "4294967296x4294967296", "0x99999999999999999999"}) {
    EXPECT_NE(refusal([&] { parse_shapes(text); }), "") << text;
  }
}

TEST(Dtypes, AnswerToPyTorchsNames) {
  EXPECT_EQ(parse_dtype("torch.float"), Dtype::f32);
  EXPECT_EQ(parse_dtype("Half"), Dtype::f16);
  EXPECT_EQ(parse_dtype("long"), Dtype::i64);
  EXPECT_EQ(parse_dtype("quint8"), Dtype::qu8);
  EXPECT_THAT(refusal([] { parse_dtype("f33"); }), HasSubstr("bf16"));
}

TEST(TensorLiterals, PrintAsTheyWereWritten) {
  for (const char* text : {"f32:2x3", "i64:4=0,1,2,9", "f32:2x3=nan", "f32:scalar=1", "f32:0x3", "i64:1000=0..49",
                           "qu8:2x3:scale0.1:zero3", "f32:9x9:sparse:nnz5:uncoalesced", "f64:2x3:transposed=-inf",
                           "c64:2=1+2j,-0.5", "i64:1=9007199254740993", "bf16:8=some-nan"}) {
    EXPECT_EQ(format_tensor(parse_tensor(text)), text);
  }
}

TEST(TensorLiterals, ThoseThatCannotBeMadeSayWhy) {
  const std::vector<std::pair<const char*, const char*>> refused{{"i64:4=1,2", "2 values"},
                                                                 {"u8:1=256", "cannot hold 256"},
                                                                 {"i32:1=0.5", "cannot hold"},
                                                                 {"i32:1=nan", "cannot hold"},
                                                                 {"f32:2x2:sparse:nnz5", "do not fit"},
                                                                 {"f32:2x2:channels_last", "4 or 5"},
                                                                 {"f32:2:scale0.5", "quantized"},
                                                                 {"qu8:2:zero300", "zero point"},
                                                                 {"i64:2=5..1", "range"},
                                                                 {"f32:2=1:transposed", "before '='"},
                                                                 {"f32:2:wavy", "transposed"},
                                                                 {"f32", "DTYPE:SHAPE"}};
  for (const auto& entry : refused) EXPECT_THAT(refusal([&] { parse_tensor(entry.first); }), HasSubstr(entry.second));
}

Schema example_schema() {
  return {"x::f",
          "x::f(...)",
          {{"self", "Tensor"},
           {"others", "Tensor?[]"},
           {"size", "SymInt[]", 2},
           {"alpha", "Scalar", 0, true},
           {"mode", "str?", 0, true},
           {"dtype", "ScalarType?", 0, true, false, true}},
          {{"a", "Tensor"}, {"b", "Tensor"}}};
}

TEST(Binding, ReadsEachWordByItsSchemaType) {
  const Call call = bind_call(example_schema(), {"f32:2", "[i64:2=0,1,none,f32:3]", "3", "dtype=torch.long", "-inf"});
  EXPECT_THAT(format_calls({call}),
              ElementsAre("x::f", "f32:2", "[i64:2=0,1,none,f32:3]", "[3,3]", "-inf", "dtype=i64"));
  EXPECT_EQ(call.values[1].items.size(), 3U);
  EXPECT_EQ(call.values[4].kind, Value::Kind::omitted);
}

TEST(Binding, AScalarKeepsItsKindAndAStringItsTextWhenPrinted) {
  for (const char* scalar : {"2", "2.0", "true", "0+1j"}) {
    const Words words = format_calls({bind_call(example_schema(), {"f32:2", "[]", "[]", scalar, "'none'"})});
    EXPECT_THAT(words, ElementsAre("x::f", "f32:2", "[]", "[]", scalar, "'none'"));
  }
}

TEST(Binding, WrongArgumentsGetTheSchema) {
  for (const Words& words : std::vector<Words>{{"f32:2"},
                                               {"3", "[]", "1"},
                                               {"f32:2", "[]", "1.5"},
                                               {"f32:2", "[]", "1", "beta=1"},
                                               {"f32:2", "[]", "1", "self=f32:1"},
                                               {"%0", "[]", "1"},
                                               {"f32:2", "[]", "1", "1", "a", "f32", "extra"}}) {
    EXPECT_THAT(refusal([&] { bind_call(example_schema(), words); }), HasSubstr("schema: x::f(...)")) << words.back();
  }
}

TEST(Binding, AReferenceMustNameAnOutputOfAnEarlierStep) {
  const std::vector<Call> earlier{bind_call(example_schema(), {"f32:2", "[]", "1"})};
  EXPECT_EQ(bind_call(example_schema(), {"%0.1", "[%0]", "1"}, earlier).values[0].output, 1);
  for (const char* reference : {"%1", "%0.2"}) {
    EXPECT_NE(refusal([&] { bind_call(example_schema(), {reference, "[]", "1"}, earlier); }), "");
  }
}

TEST(OperatorNames, PythonsSpellingWorksToo) {
  for (const char* text : {"aten::topk", "torch.ops.aten.topk.default", "aten.topk", "topk"}) {
    EXPECT_EQ(canonical_operator_name(text), "aten::topk");
  }
  EXPECT_EQ(canonical_operator_name("torch.ops.mine.add.Tensor"), "mine::add.Tensor");
  EXPECT_EQ(canonical_operator_name("add.Tensor"), "aten::add.Tensor");
}

TEST(Batches, NestAndPrintAsTheyWereWritten) {
  const std::string text = "namedtuple(f32:2x3,dict(ids=i64:2=1,2,name=str),list(),tuple(none))";
  EXPECT_EQ(format_batch(parse_batch(text)), text);
  EXPECT_EQ(parse_batch(text).children[1].children[1].key, "name");
  std::string deep;
  for (int i = 0; i < 100; ++i) deep = "list(" + deep.append(")");
  for (const std::string& bad : Words{"list(f32:2", "set(int)", "list(a=int)", "dict(a=int,a=int)", deep}) {
    EXPECT_NE(refusal([&] { parse_batch(bad); }), "") << bad;
  }
}

TEST(Text, ShellWordsAreQuotedAndControlBytesAreMadeVisible) {
  EXPECT_EQ(shell_command({"a", "[1,2]", "it's", "", "f32:2=1,2"}), R"(a '[1,2]' 'it'\''s' '' f32:2=1,2)");
  EXPECT_EQ(printable("a\x1b[1m\xff\xc3\xa9\n"), "a\\x1b[1m\\xff\xc3\xa9\\x0a");
}

}  // namespace
}  // namespace memprobe
