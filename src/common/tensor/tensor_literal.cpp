#include "common/tensor/tensor_literal.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "common/base/errors.h"
#include "common/base/names.h"
#include "common/base/numbers.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_data.h"

namespace memprobe {
namespace {

constexpr std::array<std::pair<Fill, std::string_view>, 5> kPatterns{{{Fill::random, "random"},
                                                                      {Fill::ascending, "ascending"},
                                                                      {Fill::descending, "descending"},
                                                                      {Fill::some_nan, "some-nan"},
                                                                      {Fill::some_inf, "some-inf"}}};

bool takes_only_integers(Dtype dtype) { return holds_integers(dtype) && info(dtype).category != Category::quantized; }

Number parse_element(std::string_view text, Dtype dtype) {
  auto number = read_number(text);
  if (!number) {
    throw UsageError(quote(text) +
                     " is not a value; write numbers (1,2.5,nan), a range (0..9), ascending, descending, some-nan or "
                     "some-inf, and put the layout before '='");
  }
  const bool whole = number->imag == 0 && std::fabs(number->real) < 0x1p53 && std::trunc(number->real) == number->real;
  if (takes_only_integers(dtype) && !number->exact && whole) {
    return Number::of_integer(static_cast<std::int64_t>(number->real));
  }
  return *number;
}

void parse_fill(std::string_view text, TensorSpec& spec) {
  for (const auto& [fill, name] : kPatterns) {
    if (lowercase(trim(text)) != name) continue;
    spec.fill = fill;
    return;
  }
  if (const auto dots = text.find(".."); dots != std::string_view::npos) {
    spec.fill = Fill::range;
    spec.values = {parse_element(text.substr(0, dots), spec.dtype), parse_element(text.substr(dots + 2), spec.dtype)};
    return;
  }
  refuse_digit_groups(text);
  spec.fill = Fill::values;
  for (const std::string& piece : split(text, ',')) spec.values.push_back(parse_element(piece, spec.dtype));
}

constexpr const char* kPlacingModifiers = "stridesAxB, offsetN, byteoffsetN, cpu";

/// What follows the word in `strides3x1` or `offset2`.
std::optional<std::string_view> number_after(std::string_view word, std::string_view modifier) {
  const bool has_number = modifier.starts_with(word) && modifier.find_first_of("0123456789([-") == word.size();
  return has_number ? std::optional(modifier.substr(word.size())) : std::nullopt;
}

Shape parse_strides(std::string_view text) {
  if (text.find_first_of("([") == 0) text = text.substr(1, text.size() - 2);
  Shape strides;
  for (const std::string& stride : split(replaced(text, "x", ","), ','))
    strides.push_back(parse_integer(stride, 0, kMaxElements));
  return strides;
}

/// Applies the modifiers that say where the elements lie, and returns the others.
Words apply_layout(const Words& modifiers, TensorSpec& spec) {
  Words others;
  int layouts = 0;
  for (const std::string& written : modifiers) {
    const std::string modifier = lowercase(written);
    if (const auto index = find_choice(modifier, layout_names())) {
      spec.layout = static_cast<Layout>(*index);
      spec.strides.clear();
      ++layouts;
    } else if (const auto strides = number_after("strides", modifier)) {
      spec.strides = parse_strides(*strides);
      ++layouts;
    } else if (const auto elements = number_after("offset", modifier)) {
      spec.offset_bytes = parse_integer(*elements, 0, kMaxElements) * static_cast<std::int64_t>(info(spec.dtype).bytes);
    } else if (const auto bytes = number_after("byteoffset", modifier)) {
      spec.offset_bytes = parse_integer(*bytes, 0, kMaxElements);
    } else if (modifier == "cpu") {
      spec.on_cpu = true;
    } else {
      others.push_back(written);
    }
  }
  if (layouts > 1) throw UsageError("a tensor takes one layout, or strides in its place");
  return others;
}

std::string format_layout(const TensorSpec& spec) {
  if (!spec.strides.empty()) return ":strides" + format_shape(spec.strides);
  return spec.layout == Layout::contiguous ? "" : ":" + name_of(spec.layout);
}

std::string format_place(const TensorSpec& spec) {
  const auto bytes = static_cast<std::int64_t>(info(spec.dtype).bytes);
  const std::string offset = spec.offset_bytes % bytes == 0 ? fmt::format(":offset{}", spec.offset_bytes / bytes)
                                                            : fmt::format(":byteoffset{}", spec.offset_bytes);
  return (spec.offset_bytes == 0 ? "" : offset) + (spec.on_cpu ? ":cpu" : "");
}

/// The strides that a file's tensor has when no modifier is given; none for a contiguous one.
Shape strides_from_file(const TensorSpec& spec) {
  const bool kept = spec.file.keeps_strides && spec.file.strides != geometry_of(spec.shape, Layout::contiguous).strides;
  return kept ? spec.file.strides : Shape();
}

std::string format_file(const TensorSpec& spec) {
  std::string layout = format_layout(spec);
  if (spec.layout == Layout::contiguous && spec.strides == strides_from_file(spec)) {
    layout.clear();
  } else if (layout.empty()) {
    layout = ":contiguous";
  }
  return "@" + spec.file.path + (spec.file.key.empty() ? "" : ":" + spec.file.key) + layout + format_place(spec);
}

void validate_strides(const TensorSpec& spec) {
  if (is_sparse(spec.layout) && spec.offset_bytes != 0) throw UsageError("a sparse tensor has no offset");
  if (spec.strides.empty()) return;
  if (spec.strides.size() != spec.shape.size())
    throw UsageError(fmt::format("it has {} and {}", counted(spec.shape.size(), "dimension"),
                                 counted(spec.strides.size(), "stride")));
  if (span_of(spec.shape, spec.strides) > kMaxElements)
    throw UsageError("the strides are too large: its size in bytes would overflow");
}

void parse_modifiers(const Words& modifiers, TensorSpec& spec) {
  std::optional<std::int64_t> nnz;
  for (const std::string& written : apply_layout(modifiers, spec)) {
    const std::string modifier = lowercase(written);
    if (modifier.starts_with("nnz")) {
      nnz = parse_integer(modifier.substr(3), 0);
    } else if (modifier == "uncoalesced" || modifier == "coalesced") {
      spec.coalesced = modifier == "coalesced";
    } else if (!modifier.starts_with("scale") && !modifier.starts_with("zero")) {
      throw UsageError(fmt::format("{} is not one of {}, {}, nnzN, uncoalesced, scaleX, zeroN", quote(written),
                                   join(layout_names(), ", "), kPlacingModifiers));
    } else if (info(spec.dtype).category != Category::quantized) {
      throw UsageError("scale and zero belong to the quantized dtypes qu8, qi8 and qi32");
    } else if (modifier.starts_with("scale")) {
      spec.scale = parse_positive_real(modifier.substr(5));
    } else {
      spec.zero_point = parse_integer(modifier.substr(4));
    }
  }
  if (nnz && !is_sparse(spec.layout)) throw UsageError("nnz belongs to the layouts sparse and csr");
  const bool listed = spec.fill == Fill::values && spec.values.size() > 1;
  if (is_sparse(spec.layout)) {
    spec.nnz = nnz.value_or(listed ? static_cast<std::int64_t>(spec.values.size()) : default_nnz(spec.shape));
  }
}

void validate_values(const TensorSpec& spec) {
  const DtypeInfo& type = info(spec.dtype);
  for (const Number& value : spec.values) {
    const bool in_range = value.exact && *value.exact >= type.least && *value.exact <= type.most;
    if (spec.dtype == Dtype::u64 && !value.exact && value.real >= 0x1p63)
      throw UsageError(fmt::format("a literal goes up to {}; give larger values in a .npy file", type.most));
    if ((takes_only_integers(spec.dtype) && !in_range) || (value.imag != 0 && type.category != Category::complex)) {
      throw UsageError(fmt::format("{} cannot hold {}", type.name, format_number(value)));
    }
  }
  if (spec.fill == Fill::some_nan && holds_integers(spec.dtype)) {
    throw UsageError(fmt::format("{} cannot hold nan", type.name));
  }
  if (spec.fill == Fill::range) {
    const Number& least = spec.values[0];
    const Number& most = spec.values[1];
    const bool ordered = least.exact && most.exact ? *least.exact <= *most.exact : least.real <= most.real;
    if (!ordered || !std::isfinite(least.real) || !std::isfinite(most.real)) {
      throw UsageError("a range runs from a finite number up to another");
    }
  }
  const auto given = static_cast<std::int64_t>(spec.values.size());
  if (spec.fill == Fill::values && given != 1 && given != stored_count(spec)) {
    throw UsageError(fmt::format("it has {} but stores {}; give that many, or one to fill it",
                                 counted(spec.values.size(), "value"), stored_count(spec)));
  }
}

std::string format_fill(const TensorSpec& spec) {
  Words values;
  for (const Number& value : spec.values) values.push_back(format_number(value));
  if (spec.fill == Fill::range || spec.fill == Fill::values) {
    return "=" + join(values, spec.fill == Fill::range ? ".." : ",");
  }
  for (const auto& [fill, name] : kPatterns) {
    if (fill == spec.fill && fill != Fill::random) return "=" + std::string(name);
  }
  return "";
}

}  // namespace

bool looks_like_tensor(std::string_view text) {
  const auto colon = text.find(':');
  return colon != std::string_view::npos && read_dtype(text.substr(0, colon)).has_value();
}

TensorSpec parse_tensor(std::string_view text) {
  const auto equals = text.find('=');
  const Words head = split(text.substr(0, equals), ':');
  if (head.size() < 2) throw UsageError(quote(text) + " is not a tensor; write DTYPE:SHAPE, such as f32:2x3");
  try {
    TensorSpec spec{.dtype = parse_dtype(head[0]), .shape = parse_shape(head[1])};
    if (equals != std::string_view::npos) parse_fill(text.substr(equals + 1), spec);
    parse_modifiers({head.begin() + 2, head.end()}, spec);
    validate(spec);
    return spec;
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("in {}: {}", quote(text), error.what()));
  }
}

std::string format_tensor(const TensorSpec& spec) {
  if (spec.fill == Fill::file) return format_file(spec);
  std::string text = name_of(spec.dtype) + ":" + format_shape(spec.shape);
  if (info(spec.dtype).category == Category::quantized)
    text += fmt::format(":scale{}:zero{}", spec.scale, spec.zero_point);
  text += format_layout(spec);
  if (is_sparse(spec.layout)) text += fmt::format(":nnz{}{}", spec.nnz, spec.coalesced ? "" : ":uncoalesced");
  return text + format_place(spec) + format_fill(spec);
}

bool is_layout_modifier(std::string_view word) {
  TensorSpec any;
  return apply_layout({std::string(word)}, any).empty();
}

void apply_file_modifiers(const Words& modifiers, TensorSpec& spec) {
  validate_shape(spec.shape);
  spec.strides = strides_from_file(spec);
  if (const Words others = apply_layout(modifiers, spec); !others.empty() || is_sparse(spec.layout))
    throw UsageError(fmt::format("{} is not one of a file's modifiers: a dense layout, {}",
                                 quote(others.empty() ? name_of(spec.layout) : others[0]), kPlacingModifiers));
  validate(spec);
}

void validate(const TensorSpec& spec) {
  validate_shape(spec.shape);
  validate_strides(spec);
  const DtypeInfo& type = info(spec.dtype);
  if (!layout_fits(spec.layout, spec.shape.size())) {
    throw UsageError(fmt::format("the layout {} needs {} dimensions, and {} has {}", name_of(spec.layout),
                                 spec.layout == Layout::csr ? "2" : "4 or 5", format_shape(spec.shape),
                                 spec.shape.size()));
  }
  if (!spec.coalesced && spec.layout != Layout::sparse) throw UsageError("only the layout sparse can be uncoalesced");
  if (is_sparse(spec.layout)) {
    const std::int64_t room = element_count(spec.shape);
    if (spec.nnz > room && (spec.coalesced || room == 0)) {
      throw UsageError(fmt::format("{} entries do not fit the shape {}", spec.nnz, format_shape(spec.shape)));
    }
    if (type.category == Category::quantized) throw UsageError("a quantized tensor cannot be sparse");
  }
  if (type.category == Category::quantized && (spec.zero_point < type.least || spec.zero_point > type.most)) {
    throw UsageError(fmt::format("the zero point of {} lies from {} to {}", type.name, type.least, type.most));
  }
  validate_values(spec);
}

std::int64_t default_nnz(const Shape& shape) {
  return std::min<std::int64_t>((element_count(shape) + 9) / 10, 100'000);
}

Words split_items(std::string_view text, bool may_hold_tensors) {
  if (trim(text).empty()) return {};
  if (may_hold_tensors) refuse_digit_groups(text);
  Words items;
  bool takes_values = false;
  for (const std::string& piece : split_outside_brackets(text)) {
    if (may_hold_tensors && takes_values && read_number(piece)) {
      items.back() += "," + piece;
      continue;
    }
    items.push_back(piece);
    const auto colon = piece.find(':');
    takes_values = colon != std::string::npos && piece.find('=', colon) != std::string::npos && !piece.ends_with(')') &&
                   !piece.ends_with(']');
  }
  if (items.size() > 1 && items.back().empty()) items.pop_back();
  return items;
}

}  // namespace memprobe
