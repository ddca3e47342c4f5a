// Guessing calls, and their equivalent forms.

#include <gmock/gmock.h>

#include "common/tensor/bind.h"
#include "common/tensor/tensor_literal.h"
#include "supervisor/explore/equivalent_calls.h"
#include "supervisor/explore/guesser.h"
#include "supervisor/explore/tensor_edits.h"
#include "supervisor/probes/op/operator_names.h"
#include "supervisor/verdict/fingerprint.h"

namespace memprobe {
namespace {

Schema schema_of_scaling(bool with_out) {
  Schema schema{"lib::scale", "", {{"x", "Tensor"}, {"by", "float", 0, true}}, {{"", "Tensor"}}};
  if (with_out) schema.arguments.push_back({"out", "Tensor", 0, false, true, true});
  return schema;
}

Words printed_forms(const std::vector<Call>& calls, const Words& kept = {}) {
  Words forms;
  for (const auto& moved : in_each_layout(calls, kept)) forms.push_back(join(format_calls(moved), " "));
  return forms;
}

TEST(Guesser, EveryGuessReadsBackAsItself) {
  const Schema schema{"lib::all",
                      "",
                      {{"self", "Tensor"},
                       {"indices", "Tensor?[]"},
                       {"size", "SymInt[]"},
                       {"stride", "int[]", 2},
                       {"mask", "bool[]", 3},
                       {"scales", "float[]?"},
                       {"alpha", "Scalar"},
                       {"mode", "str"},
                       {"dtype", "ScalarType?", 0, true},
                       {"layout", "Layout?", 0, true, false, true},
                       {"nested", "int[][]"},
                       {"generator", "Generator?"}}};
  Guesser guesser(schema, {"CPU", "SparseCPU", "QuantizedCPU"}, 0);
  const Words refusals{"self must be a 4-D sparse Long tensor of size [2, 0, 300]", "mode must be 'a' or \"none\"", "",
                       "indices, size(1), stride, mask, scales, layout or nested is not 7)"};
  for (std::size_t i = 0; i < 3000; ++i) {
    const Call call = guesser.next();
    const Words words = format_calls({call});
    ASSERT_EQ(format_calls({bind_call(schema, {words.begin() + 1, words.end()})}), words);
    guesser.refused(call, refusals[i % refusals.size()]);
  }
}

TEST(EquivalentCalls, WhatIsWrittenListedOrKeptIsNotRepeated) {
  const Call call = bind_call(schema_of_scaling(true), {"f32:2=1,2", "out=f32:2"});
  EXPECT_THAT(printed_forms({call}), testing::Each(testing::Not(testing::HasSubstr("expanded"))));
  EXPECT_THAT(printed_forms({call}, {"x"}),
              testing::ElementsAre("lib::scale f32:2=1,2 out=f32:2:strided", "lib::scale f32:2=1,2 out=f32:2:offset"));
}

TEST(EquivalentCalls, AnOutOverloadHasTheFunctionalOneOfTheSameInputs) {
  Schema other = schema_of_scaling(false);
  other.arguments[1].type = "Tensor";
  const Schema with_out = schema_of_scaling(true);
  EXPECT_FALSE(functional_overload(with_out, {other, with_out}));
  const auto functional = functional_overload(with_out, {other, with_out, schema_of_scaling(false)});
  const auto call =
      with_outs(bind_call(functional.value(), {"f32:3", "2"}), with_out, {tensor_value(parse_tensor("f64:3"))});
  EXPECT_EQ(join(format_calls({call.value()}), " "), "lib::scale f32:3 2.0 out=f64:3");
}

TEST(TensorEdits, StridesKeepTheirOrderGapsAndRepeatsInAnotherSize) {
  TensorSpec spec = parse_tensor("f32:8x5x9:strides1x0x100");
  resize_dimension(spec, 0, 3);
  EXPECT_EQ(format_tensor(spec), "f32:3x5x9:strides1x0x6");
}

TEST(LeftOutOperators, AreThoseWithAFileOrAnAddress) {
  const auto reason = [](const char* name, const Parameter& parameter) {
    return reason_to_leave_out({name, "", {parameter}});
  };
  EXPECT_THAT(reason("lib::decode", {"filename", "str"}), testing::HasSubstr("files"));
  EXPECT_THAT(reason("lib::save_table", {"name", "str"}), testing::HasSubstr("files"));
  EXPECT_THAT(reason("lib::lookup", {"server_url", "str?"}), testing::HasSubstr("network"));
  EXPECT_THAT(reason("c10d::broadcast_", {"tensors", "Tensor[]"}), testing::HasSubstr("network"));
  EXPECT_EQ(reason("aten::einsum", {"path", "int[]?"}) + reason("lib::load_balance", {"x", "Tensor"}), "");
}

TEST(Causes, OneKernelsFaultIsOneCauseWhicheverBlasRoutineMeetsIt) {
  const auto cause = [](const Words& functions) {
    Finding finding{.kind = FindingKind::out_of_bounds_read};
    for (const std::string& function : functions) finding.stack.push_back({function, "libtorch_cpu.so"});
    return fingerprint(finding);
  };
  const std::string attention = cause({"mkl_blas_sgemv", "at::native::attention<float>", "at::native::outer"});
  EXPECT_EQ(attention, cause({"at::native::cpublas::gemm", "at::native::attention<double>::{lambda}",
                              "at::native::attention<double>", "at::native::outer"}));
  EXPECT_NE(attention, cause({"mkl_blas_sgemv", "at::native::softmax", "at::native::outer"}));
}

}  // namespace
}  // namespace memprobe
