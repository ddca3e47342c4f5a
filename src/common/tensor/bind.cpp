#include "common/tensor/bind.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "common/base/errors.h"
#include "common/base/names.h"
#include "common/base/numbers.h"
#include "common/tensor/dtype.h"
#include "common/tensor/tensor_literal.h"

namespace memprobe {
namespace {

using Kind = Value::Kind;

/// The names of an enumeration that LibTorch passes as an integer, in the order of their values.
const Words* enumerators(std::string_view type) {
  static const Words layouts{"strided",    "sparse_coo", "sparse_csr", "mkldnn",
                             "sparse_csc", "sparse_bsr", "sparse_bsc", "jagged"};
  static const Words formats{"contiguous_format", "preserve_format", "channels_last", "channels_last_3d"};
  static const Words schemes{"per_tensor_affine", "per_channel_affine", "per_tensor_symmetric",
                             "per_channel_symmetric"};
  if (type == "Layout") return &layouts;
  if (type == "MemoryFormat") return &formats;
  return type == "QScheme" ? &schemes : nullptr;
}

Value named_integer(std::string name, std::size_t integer) {
  return {
      .kind = Kind::integer, .number = Number::of_integer(static_cast<std::int64_t>(integer)), .text = std::move(name)};
}

Value parse_enumerator(std::string_view text, const Words& names) {
  if (text.starts_with("torch.")) text.remove_prefix(6);
  auto index = find_choice(std::string(text) + "_format", names);
  if (!index && read_integer(text)) index = parse_integer(text, 0, static_cast<std::int64_t>(names.size()) - 1);
  if (!index) index = parse_choice(text, names);
  return named_integer(names[*index], *index);
}

/// These put several elements into a byte, so an operator can be asked to make such a tensor, but no literal can.
std::optional<Value> read_packed_dtype(std::string_view text) {
  constexpr std::size_t kFirstScalarType = 16;
  static const Words names{"quint4x2", "quint2x4"};
  const auto index = find_choice(text.substr(text.starts_with("torch.") ? 6 : 0), names);
  return index ? std::optional(named_integer(names[*index], kFirstScalarType + *index)) : std::nullopt;
}

Value parse_dtype_value(std::string_view text) {
  if (read_integer(text)) return integer_value(parse_integer(text, 0, INT8_MAX));
  if (auto packed = read_packed_dtype(text)) return *packed;
  const Dtype dtype = parse_dtype(text);
  return named_integer(name_of(dtype), static_cast<std::size_t>(dtype));
}

Value parse_bool(std::string_view text) {
  return boolean_value(parse_choice(text, {"false", "true", "0", "1"}) % 2 == 1);
}

Value parse_scalar(std::string_view text) {
  if (find_choice(text, {"false", "true"})) return parse_bool(text);
  const auto number = read_number(text);
  if (!number) throw UsageError(quote(text) + " is not a number");
  if (lowercase(text).ends_with('j')) return {.kind = Kind::complex, .number = *number};
  return {.kind = number->exact ? Kind::integer : Kind::real, .number = *number};
}

Value parse_string(std::string_view text) { return {.kind = Kind::string, .text = std::string(unquoted(text))}; }

class Reader {
 public:
  Reader(const Parameter& parameter, const std::vector<Call>& earlier, const FileReader& read_file_tensor)
      : parameter_(parameter), earlier_(earlier), read_file_tensor_(read_file_tensor) {}

  [[nodiscard]] Value read(std::string_view type, std::string_view text, int depth = 0) const {
    if (depth > kMaxNesting) throw UsageError(fmt::format("lists nest at most {} deep", kMaxNesting));
    if (type.ends_with('?')) {
      return lowercase(text) == "none" ? Value{.kind = Kind::none} : read(type.substr(0, type.size() - 1), text, depth);
    }
    if (text.starts_with('%') && (type != "str" || !earlier_.empty())) return reference(type, text);
    if (type.ends_with("[]")) return list(type.substr(0, type.size() - 2), text, depth);
    return single(base_type(type), text, depth);
  }

 private:
  [[nodiscard]] Value single(const std::string& type, std::string_view text, int depth) const {
    if (type == "Tensor" || type == "Storage") return tensor(text);
    if (type == "int") return integer(text);
    if (type == "float") return {.kind = Kind::real, .number = Number::of_real(parse_real(text))};
    if (type == "bool") return parse_bool(text);
    if (type == "Scalar") return parse_scalar(text);
    if (type == "complex") return {.kind = Kind::complex, .number = parse_scalar(text).number};
    if (type == "str" || type == "Device") return parse_string(text);
    if (type == "ScalarType") return parse_dtype_value(text);
    if (type == "Generator") return generator(text);
    if (const Words* names = enumerators(type)) return parse_enumerator(trim(text), *names);
    if (type == "Any") return anything(text, depth);
    throw UsageError(
        fmt::format("a value of type {} cannot be written; pass another operator's output with --then", type));
  }

  [[nodiscard]] Value anything(std::string_view text, int depth) const {
    if (lowercase(text) == "none") return {.kind = Kind::none};
    if (text.starts_with('[')) return list("Any", text, depth);
    if (looks_like_tensor(text) || text.starts_with('@')) return tensor(text);
    return read_number(text) ? parse_scalar(text) : parse_string(text);
  }

  [[nodiscard]] Value integer(std::string_view text) const {
    // Schemas spell a loss's reduction, and in some operators a dtype, as a plain int.
    const Words reductions{"none", "mean", "sum"};
    if (const auto index = find_choice(text, reductions); index && parameter_.name == "reduction") {
      return named_integer(reductions[*index], *index);
    }
    if (read_dtype(text) || read_packed_dtype(text)) return parse_dtype_value(text);
    return integer_value(parse_integer(text));
  }

  static Value generator(std::string_view text) {
    if (lowercase(text) == "generator") return integer_value(0);
    if (const auto seed = read_integer(text)) return integer_value(*seed);
    throw UsageError(quote(text) + " is not a generator; write its seed, such as 42, or none");
  }

  [[nodiscard]] Value tensor(std::string_view text) const {
    if (text.starts_with('@') && read_file_tensor_) return tensor_value(read_file_tensor_(std::string(text.substr(1))));
    return tensor_value(parse_tensor(text));
  }

  [[nodiscard]] Value list(std::string_view item_type, std::string_view text, int depth) const {
    Value value{.kind = Kind::list};
    text = trim(text);
    if ((text.starts_with('[') && text.ends_with(']')) || (text.starts_with('(') && text.ends_with(')'))) {
      for (const std::string& item : split_items(text.substr(1, text.size() - 2), base_type(item_type) != "str")) {
        value.items.push_back(read(item_type, item, depth + 1));
      }
    } else if (parameter_.fixed_length > 0 && read_number(text)) {
      value.items.assign(static_cast<std::size_t>(parameter_.fixed_length), read(item_type, text, depth + 1));
    } else {
      throw UsageError(quote(text) + " is not a list; write its items in brackets, such as [1,2]");
    }
    return value;
  }

  [[nodiscard]] Value reference(std::string_view type, std::string_view text) const {
    if (earlier_.empty()) throw UsageError(quote(text) + " refers to an earlier step, so it belongs after --then");
    const Words pieces = split(text.substr(1), '.');
    if (pieces.size() > 2) throw UsageError(quote(text) + " is not a reference; write %STEP or %STEP.OUTPUT");
    Value value{.kind = Kind::reference};
    value.step = static_cast<int>(parse_integer(pieces[0], 0, static_cast<std::int64_t>(earlier_.size()) - 1));
    const Schema& source = earlier_[static_cast<std::size_t>(value.step)].schema;
    if (source.returns.empty()) throw UsageError(source.name + " returns nothing");
    std::string found = source.returns[0].type;
    if (pieces.size() == 2 && source.returns.size() == 1 && found.ends_with("[]")) {
      value.output = static_cast<int>(parse_integer(pieces[1], 0, INT32_MAX));
      found.resize(found.size() - 2);
    } else if (pieces.size() == 2) {
      value.output =
          static_cast<int>(parse_integer(pieces[1], 0, static_cast<std::int64_t>(source.returns.size()) - 1));
      found = source.returns[static_cast<std::size_t>(value.output)].type;
    }
    const auto shape_of = [](std::string_view name) {
      return std::pair(base_type(name) == "Tensor" || name == "Storage", name.find("[]") != std::string_view::npos);
    };
    if (type != "Any" && shape_of(found) != shape_of(type)) {
      throw UsageError(fmt::format("{} has the type {}", quote(text), found));
    }
    return value;
  }

  const Parameter& parameter_;
  const std::vector<Call>& earlier_;
  const FileReader& read_file_tensor_;
};

/// The `name` of `name=value`, or nothing.
std::string_view keyword_of(std::string_view word) {
  const auto name = word.substr(0, word.find('='));
  const auto is_letter = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return name.size() < word.size() && std::all_of(name.begin(), name.end(), is_letter) ? name : std::string_view();
}

Call bind_words(const Schema& schema, const Words& words, const std::vector<Call>& earlier,
                const FileReader& read_file_tensor) {
  const auto& parameters = schema.arguments;
  Call call{schema, std::vector<Value>(parameters.size())};
  std::size_t next = 0;
  for (std::string_view word : words) {
    std::size_t index = next;
    if (const auto keyword = keyword_of(word); !keyword.empty()) {
      for (index = 0; index < parameters.size() && parameters[index].name != keyword;) ++index;
      if (index == parameters.size()) throw UsageError("it has no argument named " + quote(keyword));
      word.remove_prefix(keyword.size() + 1);
    } else {
      while (index < parameters.size() && call.values[index].kind != Kind::omitted) ++index;
      if (index == parameters.size()) {
        throw UsageError(fmt::format("it takes {}, so {} is one too many", counted(index, "argument"), quote(word)));
      }
      next = index + 1;
    }
    const Parameter& parameter = parameters[index];
    if (call.values[index].kind != Kind::omitted) throw UsageError(quote(parameter.name) + " is given twice");
    try {
      call.values[index] = Reader(parameter, earlier, read_file_tensor).read(parameter.type, word);
    } catch (const UsageError& error) {
      throw UsageError(fmt::format("argument '{}' ({}): {}", parameter.name, parameter.type, error.what()));
    }
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (call.values[i].kind == Kind::omitted && !parameters[i].has_default) {
      throw UsageError(fmt::format("argument '{}' ({}) is missing", parameters[i].name, parameters[i].type));
    }
  }
  return call;
}

std::string format_string(const std::string& text) {
  const bool plain = !text.empty() && lowercase(text) != "none" && text.find_first_of("%'\"-") != 0 &&
                     text.find('=') == std::string::npos;
  return plain ? text : "'" + text + "'";
}

}  // namespace

std::string canonical_operator_name(std::string_view text) {
  std::string name(trim(text));
  const bool python = name.starts_with("torch.ops.");
  if (python) name.erase(0, 10);
  if (name.find("::") == std::string::npos) {
    const auto dot = name.find('.');
    const bool has_namespace = python || name.starts_with("aten.") || name.starts_with("torchvision.") ||
                               std::count(name.begin(), name.end(), '.') == 2;
    name = has_namespace && dot != std::string::npos ? name.replace(dot, 1, "::") : "aten::" + name;
  }
  if (name.ends_with(".default")) name.resize(name.size() - 8);
  return name;
}

std::string base_type(std::string_view type) {
  std::string base(type.substr(0, type.find_first_of("?[")));
  return base.starts_with("Sym") ? lowercase(base.substr(3)) : base;
}

Call bind_call(const Schema& schema, const Words& words, const std::vector<Call>& earlier,
               const FileReader& read_file_tensor) {
  try {
    return bind_words(schema, words, earlier, read_file_tensor);
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("{}: {}\n  schema: {}", schema.name, error.what(), schema.text));
  }
}

Value bind_argument(const Parameter& parameter, std::string_view text) {
  return Reader(parameter, {}, {}).read(parameter.type, text);
}

std::string format_value(const Value& value) {
  switch (value.kind) {
    case Kind::omitted: return "";
    case Kind::none: return "none";
    case Kind::boolean: return value.number.real != 0 ? "true" : "false";
    case Kind::integer: return value.text.empty() ? format_number(value.number) : value.text;
    case Kind::real: return format_number(value.number);
    case Kind::complex: return fmt::format("{}{:+}j", value.number.real, value.number.imag);
    case Kind::string: return format_string(value.text);
    case Kind::tensor: return format_tensor(value.tensor);
    case Kind::reference:
      return value.output < 0 ? fmt::format("%{}", value.step) : fmt::format("%{}.{}", value.step, value.output);
    case Kind::list: break;
  }
  Words items;
  for (const Value& item : value.items) {
    // A list's items are trimmed when they are read.
    const bool padded = item.kind == Kind::string && trim(item.text) != item.text;
    items.push_back(padded ? "'" + item.text + "'" : format_value(item));
  }
  return "[" + join(items, ",") + "]";
}

Words format_calls(const std::vector<Call>& calls) {
  Words words;
  for (const Call& call : calls) {
    if (!words.empty()) words.emplace_back("--then");
    words.push_back(call.schema.name);
    bool by_name = false;
    for (std::size_t i = 0; i < call.values.size(); ++i) {
      const Parameter& parameter = call.schema.arguments[i];
      const bool omitted = call.values[i].kind == Kind::omitted;
      by_name = by_name || omitted || parameter.keyword_only;
      if (!omitted) words.push_back((by_name ? parameter.name + "=" : "") + format_value(call.values[i]));
    }
  }
  return words;
}

Value boolean_value(bool boolean) { return {.kind = Kind::boolean, .number = Number::of_integer(boolean ? 1 : 0)}; }

Value tensor_value(TensorSpec spec) { return {.kind = Kind::tensor, .tensor = std::move(spec)}; }

Value integer_value(std::int64_t integer) { return {.kind = Kind::integer, .number = Number::of_integer(integer)}; }

}  // namespace memprobe
