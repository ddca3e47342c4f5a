#include "supervisor/probes/subcommand.h"

#include "common/base/names.h"
#include "common/tensor/dtype.h"

namespace memprobe {

Option dtype_option(std::vector<Dtype>& dtypes, const std::string& choices) {
  return {"--dtype", "LIST", choices + " (default f32)", [&](Text text) { append_each(dtypes, text, parse_dtype); },
          dtype_names()};
}

Option layout_option(std::vector<Layout>& layouts, const std::string& whose) {
  return {"--layout", "LIST",
          "Of " + whose + ": contiguous (default), transposed, strided, offset, expanded, channels_last",
          [&](Text text) { append_each(layouts, text, parse_layout); }, layout_names()};
}

}  // namespace memprobe
