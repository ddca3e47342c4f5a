#include "common/base/names.h"
#include "common/base/numbers.h"
#include "common/tensor/shape.h"
#include "supervisor/probes/topk/topk.h"

namespace memprobe {

Subcommand topk_command(TopkOptions& topk) {
  const auto parse_values = [](Text text) { return static_cast<TopkValues>(parse_choice(text, topk_values_names())); };
  return {
      "Run aten::topk under the guard heap, and judge its result",
      "Examples:\n  memprobe topk --shape 256x100000 --k 100\n  memprobe topk --shape 8x64 --k 4 --sweep 1000",
      {{"--shape", "LIST", "Such as 2x3 or 2x3,4x5 (default 8x64)",
        [&](Text text) { append(topk.shapes, parse_shapes(text)); }},
       {"--k", "LIST", "How many to select, such as 100 or 1..8 (default 4)",
        [&](Text text) {
          append(topk.ks, parse_list(text, [](std::string_view item) { return parse_integer(item, 0); }));
        }},
       {"--dim", "N", "The dimension to select along (default -1)", [&](Text text) { topk.dim = parse_integer(text); }},
       dtype_option(topk.dtypes, "f16, bf16, f32, f64, i8, u8, i16, i32, i64, qu8, qi8, qi32"),
       layout_option(topk.layouts, "the input"),
       {"--values", "LIST", "random (default), equal, ascending, descending, nan, inf",
        [&, parse_values](Text text) { append_each(topk.values, text, parse_values); }, topk_values_names()},
       {"--smallest", "", "Select the smallest instead of the largest", [&](Text) { topk.smallest = true; }},
       {"--unsorted", "", "Do not ask for sorted output", [&](Text) { topk.unsorted = true; }}}};
}

}  // namespace memprobe
