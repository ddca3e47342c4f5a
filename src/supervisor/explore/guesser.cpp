#include "supervisor/explore/guesser.h"

#include <algorithm>

#include "common/tensor/bind.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "supervisor/explore/argument_guesses.h"
#include "supervisor/explore/edges.h"
#include "supervisor/explore/refusals.h"
#include "supervisor/explore/tensor_edits.h"
#include "supervisor/libtorch/back_ends.h"

namespace memprobe {
namespace {

/// The first guesses are the plainest: float32 in each of these ranks.
constexpr std::array<std::size_t, 5> kFirstRanks{2, 4, 3, 1, 5};
constexpr std::size_t kMaxRefusals = 200;
constexpr std::int64_t kMaxGuessedElements = 4096;

std::int64_t most_elements(std::vector<Call>& calls) {
  std::int64_t most = 0;
  for (const TensorSpec* spec : tensors_of(calls)) most = std::max(most, element_count(spec->shape));
  return most;
}

void change_float_dtype(std::vector<Call>& calls, Dtype from, Random& random) {
  using enum Dtype;
  const Dtype to = random.pick({f32, f64, f16, bf16, bf16, c64, i64, i32, u8});
  for (TensorSpec* spec : tensors_of(calls)) change_dtype(*spec, spec->dtype == from ? to : spec->dtype);
}

/// At one position from the front or the back of every shape that has that size there, or else everywhere.
void change_size(std::vector<Call>& calls, const Shape& like, Random& random) {
  const std::size_t position = random.index(like.size());
  const std::int64_t from = like[position];
  const auto to = random.pick<std::int64_t>({1, 2, 3, 3, 4, 5, 5, 7, 8, 9, 17, 33});
  if (random.one_in(3)) {
    resize_everywhere(calls, from, to);
    if (from > 1 && !random.one_in(4)) replace_integers(calls, from, to);
    return;
  }
  const bool from_back = random.one_in(2);
  for (TensorSpec* spec : tensors_of(calls)) {
    const std::size_t d = from_back ? position + spec->shape.size() - like.size() : position;
    if (d < spec->shape.size() && spec->shape[d] == from) resize_dimension(*spec, d, to);
  }
}

void change_option(Call& call, const TensorSpec& like, Random& random) {
  const std::size_t index = random.index(call.values.size());
  Value& value = call.values[index];
  const Parameter& parameter = call.schema.arguments[index];
  if (value.kind == Value::Kind::boolean) {
    value = boolean_value(value.number.real == 0);
  } else if (value.kind == Value::Kind::omitted || value.kind == Value::Kind::none) {
    value = guessed_argument(
        parameter, {like.shape.size(), like.shape.empty() ? 1 : like.shape[0], like.dtype, Layout::contiguous, true},
        random);
  } else if (base_type(parameter.type) == "int") {
    const Value small = integer_value(random.between(1, 3));
    if (value.kind == Value::Kind::integer) value = small;
    for (Value& item : value.items) item = item.kind == Value::Kind::integer ? small : item;
  }
}

/// An operator that makes a tensor from nothing does that on the CPU, unless it is told otherwise.
void ask_for_device(Call& call, const std::string& type) {
  for (std::size_t i = 0; i < call.values.size(); ++i) {
    const Parameter& parameter = call.schema.arguments[i];
    if (parameter.type == "Device" || parameter.type == "Device?") call.values[i] = bind_argument(parameter, type);
  }
}

}  // namespace

Guesser::Guesser(Schema schema, const Words& backends, std::uint64_t seed, std::string device_type)
    : schema_(std::move(schema)), random_(seed), device_type_(std::move(device_type)) {
  const std::string device = dispatch_key_of(device_type_);
  for (const std::string& backend : backends) {
    if (backend == "Sparse" + device) special_kinds_.emplace_back(Layout::sparse, Dtype::f32);
    if (backend == "SparseCsr" + device) special_kinds_.emplace_back(Layout::csr, Dtype::f32);
    if (backend == "Quantized" + device) special_kinds_.emplace_back(Layout::contiguous, Dtype::qu8);
    takes_dense_ = takes_dense_ || backend == device || backend.starts_with("Composite");
  }
}

Call Guesser::from_schema() {
  Theme theme =
      guesses_ < kFirstRanks.size() ? Theme{kFirstRanks.at(guesses_), guesses_ == 0 ? 3 : 2} : any_theme(random_);
  if (!special_kinds_.empty() && (!takes_dense_ || (guesses_ >= kFirstRanks.size() && random_.one_in(3))))
    std::tie(theme.layout, theme.dtype) = random_.pick(special_kinds_);
  Call call{schema_, {}};
  for (const Parameter& parameter : schema_.arguments)
    call.values.push_back(guessed_argument(parameter, theme, random_));
  return call;
}

/// Lengths and offsets often have to be on the CPU. One tensor stays on the GPU, or no kernel would run there.
void Guesser::move_a_tensor(std::vector<Call>& calls) {
  const auto tensors = tensors_of(calls);
  if (tensors.empty()) return;
  TensorSpec& moved = *random_.pick(tensors);
  moved.on_cpu = !moved.on_cpu && std::ranges::count(tensors, false, &TensorSpec::on_cpu) > 1;
}

Call Guesser::next() {
  for (;; ++guesses_) {
    std::vector<Call> calls;
    if (guesses_ < kFirstRanks.size() || refusals_.empty() || random_.one_in(5)) {
      calls = {from_schema()};
    } else {
      Refusal& least_tried = std::min_element(refusals_.begin(), refusals_.end(), [](const auto& a, const auto& b) {
                               return a.second.tries < b.second.tries;
                             })->second;
      ++least_tried.tries;
      const bool is_about_device =
          device_type_ != "cpu" && lowercase(least_tried.message).find("cpu") != std::string::npos;
      calls = {least_tried.call};
      if (is_about_device && !random_.one_in(4)) {
        move_a_tensor(calls);
      } else {
        calls = {after_refusal(calls[0], least_tried.message, random_)};
      }
    }
    if (device_type_ != "cpu") ask_for_device(calls[0], device_type_);
    if (!can_be_made(calls) || most_elements(calls) > kMaxGuessedElements) continue;
    ++guesses_;
    return calls[0];
  }
}

void Guesser::refused(const Call& call, const std::string& message) {
  std::string key = message;
  // The digit of `argument #2` or `size(1)` tells one check from another. Other numbers only repeat the guess.
  for (std::size_t i = key.size(); i-- > 1;) {
    if (std::string_view("0123456789-, x").find(key[i]) != std::string_view::npos && key[i - 1] != '#' &&
        key[i - 1] != '(')
      key.erase(i, 1);
  }
  const auto known = refusals_.find(key);
  if (known == refusals_.end() && refusals_.size() < kMaxRefusals) refusals_[key] = {call, message};
  if (known != refusals_.end() && random_.one_in(4)) known->second = {call, message, known->second.tries};
}

std::vector<Call> similar_calls(std::vector<Call> calls, Random& random) {
  std::vector<Call> original = calls;
  // What passes becomes the start of further calls, so any room to grow would add up.
  const std::int64_t budget = std::max(most_elements(calls), element_budget(0));
  for (int left = random.pick({1, 1, 2, 3}); left > 0 && !tensors_of(calls).empty(); --left) {
    const TensorSpec like = *random.pick(tensors_of(calls));
    const std::size_t choice = random.index(4);
    if (choice == 0 && !holds_integers(like.dtype)) {
      change_float_dtype(calls, like.dtype, random);
    } else if (choice == 1 && !calls.back().values.empty()) {
      change_option(calls.back(), like, random);
    } else if (!like.shape.empty()) {
      change_size(calls, like.shape, random);
    }
    if (!can_be_made(calls) || most_elements(calls) > budget) return original;
  }
  return calls;
}

}  // namespace memprobe
