#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "common/tensor/batch_literal.h"
#include "common/tensor/dtype.h"
#include "supervisor/probes/pin/pin.h"
#include "supervisor/process/installation.h"

namespace memprobe {
namespace {

std::int64_t parse_lock_size(std::string_view text) {
  const std::int64_t bytes = parse_size(text);
  if (bytes == 0) throw UsageError("0 bytes lock nothing; write a size such as 1MiB");
  return bytes;
}

std::string parse_pin_function(Text text) {
  const auto colon = text.rfind(':');
  if (colon == std::string::npos || colon == 0 || colon + 1 == text.size())
    throw UsageError(quote(text) + " is not MODULE:FUNCTION or FILE.py:FUNCTION");
  const std::string where = text.substr(0, colon);
  return where.ends_with(".py") ? absolute_path(where) + text.substr(colon) : text;
}

/// A tensor such as `f32:scalar` has a colon too.
bool names_function(Text text) {
  const std::string where = text.substr(0, text.rfind(':'));
  const auto is_name = [](const std::string& name) {
    return !name.empty() && std::isdigit(static_cast<unsigned char>(name[0])) == 0 &&
           std::ranges::all_of(
               name, [](unsigned char c) { return c == '_' || c == '.' || c >= 0x80 || std::isalnum(c) != 0; });
  };
  return where.ends_with(".py") ||
         (where != text && is_name(where) && is_name(text.substr(where.size() + 1)) && !read_dtype(where));
}

void add_batch(Text text, PinOptions& pin) {
  names_function(text) ? append(pin.sources, {parse_pin_function(text)}) : pin.batches.push_back(parse_batch(text));
}

}  // namespace

Subcommand pin_command(PinOptions& pin) {
  return {"Check that pages can be locked, and that pinning a batch keeps its structure",
          "Containers: tuple, list, dict, namedtuple, ordereddict, defaultdict, dataclass.\nLeaves: tensors such as "
          "f32:2x3, str, bytes, int, none.\n\n"
          "Examples:\n  memprobe pin --size 1MiB\n  memprobe pin --batch "
          "'namedtuple(f32:2x3,dict(ids=i64:4,name=str))'\n  memprobe pin --batch data.py:make_loader",
          {{"--size", "LIST", "How much to lock, such as 1MiB,1GiB",
            [&](Text text) { append(pin.sizes, parse_list(text, parse_lock_size)); }},
           {"--batch", "SPEC",
            "A batch to send through the pin function, or FILE.py:FUNCTION or MODULE:FUNCTION that returns one or a "
            "DataLoader; may repeat",
            [&](Text text) { add_batch(text, pin); }},
           {"--pin-fn", "MODULE:FUNCTION", "Or FILE.py:FUNCTION (default: the one that PyTorch's DataLoader uses)",
            [&](Text text) { pin.function = parse_pin_function(text); }}}};
}

}  // namespace memprobe
