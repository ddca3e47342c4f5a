#include "common/base/errors.h"
#include "supervisor/probes/op/op.h"

namespace memprobe {
namespace {

constexpr const char* kOperatorHelp = R"(OP ARG... [--then OP ARG...]...
  OP is a dispatcher name, such as aten::add.Tensor. Arguments follow its schema, in order or as name=value.
  f32:2x3            a seeded random tensor     i64:4=0,1,2,9   given values     i64:100=0..49  a range
  f32:2x3:transposed a layout                   f32:9x9:sparse:nnz5              qu8:2x3:scale0.1:zero3
  f32:2x3:strides1x4 strides of your own        @x.npy  @model.pt:fc.weight      @w.safetensors:KEY:strided
  3 0.5 true none [1,2]                         %0 %0.1  an earlier step's output

Examples:
  memprobe op aten::add.Tensor f32:2x3 f32:3 alpha=2
  memprobe op mylib::blur f32:1x3x8x8 3 --load ./libmylib.so --sweep 1000 --repro bug.py)";

}  // namespace

Subcommand op_command(OpOptions& op) {
  const auto take_calls = [&](const Steps& steps) {
    if (steps.empty())
      throw UsageError("op needs an operator and its arguments, such as: memprobe op aten::topk f32:2x8 3");
    op.steps = steps;
  };
  return {
      "Run any dispatcher operator under every detector",
      kOperatorHelp,
      {{"--backward", "", "Also run the backward pass, and check the gradients",
        [&](Text) { op.checks.backward = true; }},
       {"--equivalent", "", "Also compare the result with that of the same call on contiguous tensors and without out=",
        [&](Text) { op.checks.equivalent = true; }}},
      take_calls};
}

}  // namespace memprobe
