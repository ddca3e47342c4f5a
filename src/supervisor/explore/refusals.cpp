#include "supervisor/explore/refusals.h"

#include <algorithm>
#include <cctype>
#include <map>

#include "common/base/numbers.h"
#include "common/tensor/bind.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "supervisor/explore/argument_guesses.h"
#include "supervisor/explore/tensor_edits.h"

namespace memprobe {
namespace {

/// A larger number in a message is a line or a limit, and no size to try.
constexpr std::int64_t kLargestHint = 256;
constexpr std::size_t kLargestRank = 6;

std::optional<Dtype> dtype_meant_by(const std::string& word) {
  using enum Dtype;
  static const std::map<std::string, Dtype> meanings{
      {"integral", i64}, {"integer", i64},   {"boolean", boolean},  {"complex", c64},    {"complexfloat", c64},
      {"floating", f32}, {"quantized", qu8}, {"quantizedcpu", qu8}, {"quantizer", qu8},  {"qtensor", qu8},
      {"fp32", f32},     {"fp16", f16},      {"unsigned", u8},      {"float8", f8e4m3fn}};
  if (const auto found = meanings.find(word); found != meanings.end()) return found->second;
  // As in kLong, int64_t and LongTensor.
  const std::string bare = replaced(replaced(word.starts_with('k') ? word.substr(1) : word, "_t", ""), "tensor", "");
  return read_dtype(bare);
}

/// What a message names.
struct Hints {
  explicit Hints(const std::string& message) {
    bool in_brackets = false;
    for (std::size_t start = 0; start < message.size();) {
      std::size_t end = start;
      while (end < message.size() &&
             (std::isalnum(static_cast<unsigned char>(message[end])) != 0 || message[end] == '_'))
        ++end;
      if (end != start) {
        take_word(message.substr(start, end - start), in_brackets,
                  start > 0 && std::string_view("'\"`").find(message[start - 1]) != std::string_view::npos);
      } else if (std::string_view("[({").find(message[start]) != std::string_view::npos) {
        in_brackets = true;
        shapes.emplace_back();
      } else if (std::string_view("])}").find(message[start]) != std::string_view::npos) {
        in_brackets = false;
      }
      start = std::max(end, start + 1);
    }
    std::erase_if(shapes, [](const Shape& shape) { return shape.empty() || shape.size() > kLargestRank; });
  }

  void take_word(const std::string& written, bool in_brackets, bool quoted) {
    const std::string word = lowercase(written);
    const auto number = read_integer(word.ends_with('d') ? word.substr(0, word.size() - 1) : word);
    if (number && *number <= kLargestHint) numbers.push_back(*number);
    if (number && *number <= kLargestHint && in_brackets) shapes.back().push_back(*number);
    if (const auto dtype = dtype_meant_by(word)) dtypes.push_back(*dtype);
    if (word.starts_with("sparse") || word == "coo" || word == "backend") layouts.push_back(Layout::sparse);
    if (word.find("csr") != std::string::npos || word == "compressed" || word == "backend")
      layouts.push_back(Layout::csr);
    if (word == "strided" || word == "dense") layouts.push_back(Layout::contiguous);
    if (quoted) strings.push_back(written);
    words.push_back(word);
  }

  [[nodiscard]] bool names(const Parameter& parameter) const {
    const std::string name = lowercase(parameter.name);
    return std::any_of(words.begin(), words.end(), [&](const std::string& word) {
      return word == name || word == replaced(name, "_", "") || word == name + "_" ||
             (word.size() > 3 && name.starts_with(word)) || (name == "self" && word == "input") ||
             (name == "layout" && word == "backend");
    });
  }

  Words words;
  Words strings;
  Shape numbers;
  std::vector<Shape> shapes;
  std::vector<Dtype> dtypes;
  std::vector<Layout> layouts;
};

class Repair {
 public:
  Repair(std::vector<Call>& calls, const Hints& hints, Random& random) : calls_(calls), hints_(hints), random_(random) {
    for (const TensorSpec* spec : tensors_of(calls_))
      sizes_.insert(sizes_.end(), spec->shape.begin(), spec->shape.end());
    if (sizes_.empty()) sizes_.push_back(2);
  }

  void change_something() {
    Call& call = calls_[0];
    std::vector<std::size_t> named;
    for (std::size_t i = 0; i < call.values.size(); ++i) {
      if (hints_.names(call.schema.arguments[i])) named.push_back(i);
    }
    if (random_.one_in(8) && !tensors_of(calls_).empty()) return change_all_tensors();
    const std::size_t index =
        named.empty() || random_.one_in(4) ? random_.index(call.values.size()) : random_.pick(named);
    change(call.schema.arguments[index], call.values[index]);
  }

 private:
  std::int64_t number() {
    if (!hints_.numbers.empty() && !random_.one_in(3)) return random_.pick(hints_.numbers);
    const std::int64_t size = random_.pick(sizes_);
    return random_.pick<std::int64_t>({0, 1, 1, 2, size, size, size + 1, 2 * size, 4 * size, size * size});
  }

  Dtype dtype() {
    return hints_.dtypes.empty() || random_.one_in(8) ? any_theme(random_).dtype : random_.pick(hints_.dtypes);
  }

  void change_all_tensors() {
    const auto tensors = tensors_of(calls_);
    const TensorSpec like = *random_.pick(tensors);
    if (!hints_.dtypes.empty() && !random_.one_in(4)) {
      const Dtype to = dtype();
      for (TensorSpec* spec : tensors) change_dtype(*spec, spec->dtype == like.dtype ? to : spec->dtype);
    } else if (random_.one_in(2)) {
      const auto rank = static_cast<std::size_t>(number());
      for (TensorSpec* spec : tensors)
        set_rank(*spec, spec->shape.size() == like.shape.size() ? rank : spec->shape.size());
    } else {
      const std::int64_t from = random_.pick(sizes_);
      const std::int64_t to = std::max<std::int64_t>(number(), 1);
      resize_everywhere(calls_, from, to);
      if (from > 1) replace_integers(calls_, from, to);
    }
  }

  void change(const Parameter& parameter, Value& value) {
    using Kind = Value::Kind;
    const std::string type = base_type(parameter.type);
    if (type == "Layout") {
      value = bind_argument({parameter.name, type}, random_.pick({"strided", "sparse_coo", "sparse_csr"}));
    } else if (random_.one_in(8) || value.kind == Kind::omitted || value.kind == Kind::none ||
               value.kind == Kind::real) {
      Theme theme = any_theme(random_);
      theme.size = std::max<std::int64_t>(random_.pick(sizes_), 1);
      theme.fills_in = !random_.one_in(4);
      value = guessed_argument(parameter, theme, random_);
    } else if (value.kind == Kind::list) {
      change_list(parameter, value);
    } else if (value.kind == Kind::tensor) {
      change_tensor(value.tensor);
    } else if (value.kind == Kind::boolean) {
      value = boolean_value(value.number.real == 0);
    } else if (type == "ScalarType") {
      value = bind_argument({parameter.name, type}, name_of(dtype()));
    } else if (type == "int" || type == "Scalar") {
      value = integer_value(random_.one_in(8) ? -1 : number());
    } else if (type == "str" && !hints_.words.empty()) {
      value.text = random_.pick(hints_.strings.empty() ? hints_.words : hints_.strings);
    }
  }

  void change_list(const Parameter& parameter, Value& list) {
    const bool of_integers = base_type(parameter.type) == "int" && parameter.type.find("[][]") == std::string::npos;
    const Parameter item{parameter.name, base_type(parameter.type)};
    if (of_integers && (list.items.empty() || random_.one_in(3))) {
      list.items.clear();
      for (const std::int64_t size : shape()) list.items.push_back(integer_value(size));
    } else if (!list.items.empty() && random_.one_in(3)) {
      list.items.resize(static_cast<std::size_t>(std::min<std::int64_t>(number(), 8)), Value(list.items.back()));
    } else if (!list.items.empty() && list.items[0].kind != Value::Kind::list) {
      Value& changed = list.items[random_.index(list.items.size())];
      const Value before = changed;
      change(item, changed);
      if (changed.kind == Value::Kind::omitted) changed = before;
      if (random_.one_in(2)) std::fill(list.items.begin(), list.items.end(), Value(changed));
    }
  }

  /// One that the message shows, or another tensor's.
  Shape shape() {
    const auto tensors = tensors_of(calls_);
    if (!hints_.shapes.empty() && !random_.one_in(4)) return random_.pick(hints_.shapes);
    return tensors.empty() ? Shape{number()} : random_.pick(tensors)->shape;
  }

  void set_rank(TensorSpec& spec, std::size_t rank) {
    const std::int64_t size = spec.shape.empty() ? random_.pick(sizes_) : spec.shape.back();
    while (spec.shape.size() > rank) remove_dimension(spec, spec.shape.size() - 1);
    while (spec.shape.size() < rank && rank <= kLargestRank) {
      insert_dimension(spec, 0);
      resize_dimension(spec, 0, size);
    }
  }

  void change_tensor(TensorSpec& spec) {
    const std::size_t choice = random_.index(12);
    if (!hints_.layouts.empty() && random_.one_in(2)) {
      change_layout(spec, random_.pick(hints_.layouts));
      spec.nnz = is_sparse(spec.layout) ? (element_count(spec.shape) + 1) / 2 : 0;
    } else if (choice == 0 || (!hints_.dtypes.empty() && !random_.one_in(3))) {
      change_dtype(spec, dtype());
    } else if (choice < 3 || (!hints_.shapes.empty() && random_.one_in(3))) {
      const Shape wanted = shape();
      set_rank(spec, wanted.size());
      for (std::size_t d = 0; d < spec.shape.size() && d < wanted.size(); ++d) resize_dimension(spec, d, wanted[d]);
    } else if (choice < 7 || spec.shape.empty()) {
      set_rank(spec, static_cast<std::size_t>(number()));
    } else if (choice < 11) {
      const std::int64_t size = std::max<std::int64_t>(number(), 1);
      resize_dimension(spec, random_.index(spec.shape.size()), size);
    } else {
      spec.fill = Fill::values;
      spec.values = {Number::of_integer(random_.pick<std::int64_t>({0, 1, number()}))};
    }
  }

  std::vector<Call>& calls_;
  const Hints& hints_;
  Random& random_;
  Shape sizes_;
};

}  // namespace

Call after_refusal(Call call, const std::string& message, Random& random) {
  if (call.values.empty()) return call;
  const Hints hints(message);
  std::vector<Call> calls{std::move(call)};
  for (int left = random.pick({1, 1, 1, 2}); left > 0 && can_be_made(calls); --left)
    Repair(calls, hints, random).change_something();
  return calls[0];
}

}  // namespace memprobe
