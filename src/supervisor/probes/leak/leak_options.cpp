#include "common/base/numbers.h"
#include "common/tensor/shape.h"
#include "supervisor/probes/leak/leak.h"

namespace memprobe {

Subcommand leak_command(LeakOptions& leak) {
  return {"Call dense + sparse addition, or any operator, again and again, and count what stays allocated",
          "To check another operator, give OP ARG... as for `memprobe op`.\n\nExamples:\n  memprobe leak\n"
          "  memprobe leak aten::mm f32:4x4:csr:nnz16 f32:4x4:csr:nnz16",
          {{"--shape", "LIST", "Of both operands (default 16x16)",
            [&](Text text) { append(leak.shapes, parse_shapes(text)); }},
           {"--nnz", "N", "Entries of the sparse operand (default 8)",
            [&](Text text) { leak.nnz = parse_integer(text, 0, INT32_MAX); }},
           dtype_option(leak.dtypes, "Of both operands"),
           layout_option(leak.layouts, "the dense operand"),
           {"--alpha", "N", "The factor on the sparse operand (default 1)",
            [&](Text text) { leak.alpha = parse_integer(text); }},
           {"--uncoalesced", "", "Give the sparse operand unsorted and repeated indices",
            [&](Text) { leak.uncoalesced = true; }},
           {"--in-place", "", "Add into the dense operand", [&](Text) { leak.in_place = true; }},
           {"--iterations", "N", "Calls to make; more follow while memory grows (default 1000, or as many as take 2 s)",
            [&](Text text) { leak.iterations = parse_integer(text, 1); }},
           {"--tolerance", "SIZE", "Steady growth to accept over --iterations calls (default 0)",
            [&](Text text) { leak.tolerance_bytes = parse_size(text); }}},
          [&](const Steps& steps) { leak.steps = steps; }};
}

}  // namespace memprobe
