#include "supervisor/probes/hunt/call_generator.h"

#include <algorithm>
#include <cmath>

#include "common/tensor/bind.h"
#include "common/tensor/dtype.h"
#include "supervisor/explore/call_edits.h"
#include "supervisor/explore/equivalent_calls.h"
#include "supervisor/explore/tensor_edits.h"
#include "supervisor/probes/op/exemptions.h"

namespace memprobe {
namespace {

using Purpose = HuntCall::Purpose;

constexpr std::size_t kMaxBases = 32;
/// This many bases are tried in every layout, and the later ones in some.
constexpr std::size_t kThoroughBases = 2;
constexpr int kDrawsForANewCall = 50;
/// Beyond this many calls a repeat does no harm, and memory stays flat.
constexpr std::size_t kMaxRemembered = 50'000;
constexpr int kRefusalsToGiveUp = 3;

std::uint64_t seed_for(const OperatorUnderTest& tested, const Settings& settings) {
  return random_at(settings.seed, stable_hash(tested.listed.schema.name));
}

/// The calls with each scalar in turn made the least integer that a float as wide as the dtype cannot hold.
void add_large_scalars(const std::vector<Call>& calls, Dtype dtype, std::vector<std::vector<Call>>& all) {
  for (std::size_t i = 0; i < calls.back().values.size(); ++i) {
    if (base_type(calls.back().schema.arguments[i].type) != "Scalar" ||
        calls.back().values[i].kind == Value::Kind::list)
      continue;
    all.emplace_back(calls).back().values[i] =
        integer_value((std::int64_t{1} << (dtype == Dtype::i32 ? 24U : 53U)) + 1);
  }
}

/// A back end's kernel may compute in float whatever it is given, so the integers are as large as a sum allows.
std::vector<std::vector<Call>> in_each_dtype(const std::vector<Call>& base) {
  using enum Dtype;
  std::vector<std::vector<Call>> all;
  for (const Dtype dtype : {c64, f64, bf16, f16, i8, i16, u8, i64, i32, boolean}) {
    std::vector<Call> calls = base;
    std::vector<TensorSpec*> changed = tensors_of(calls);
    std::erase_if(changed, [](const TensorSpec* spec) { return holds_integers(spec->dtype); });
    for (TensorSpec* spec : changed) change_dtype(*spec, dtype);
    if (changed.empty() || !can_be_made(calls)) continue;
    if (dtype == i32 || dtype == i64) add_large_scalars(calls, dtype, all);
    for (TensorSpec* spec : changed) {
      if (info(dtype).category != Category::integer || spec->fill != Fill::random) continue;
      spec->fill = Fill::range;
      spec->values = {Number::of_integer(info(dtype).least / 2), Number::of_integer(info(dtype).most / 2)};
    }
    all.push_back(std::move(calls));
  }
  return all;
}

}  // namespace

CallGenerator::CallGenerator(const OperatorUnderTest& tested, const Settings& settings)
    : tested_(tested),
      kept_(settings.keep),
      compares_with_cpu_(settings.on_back_end()),
      random_(seed_for(tested, settings)),
      guesser_(tested.listed.schema, tested.listed.backends, random_.bits(), settings.device_type()) {
  if (tested.functional)
    functional_guesser_.emplace(*tested.functional, tested.listed.backends, random_.bits(), settings.device_type());
  for (const Program& program : tested.given) {
    given_.push_back({program.calls, Purpose::given, InputClass::given});
    if (program.backward) given_.push_back({program.calls, Purpose::form, InputClass::given, true});
  }
  for (const Program& program : tested.given_functional) queue_.push_back({program.calls, Purpose::outputs});
}

std::optional<HuntCall> CallGenerator::next() {
  std::optional<HuntCall> hunt_call = next_new();
  if (hunt_call && hunt_call->input_class == InputClass::equivalent && !reason_to_differ(hunt_call->calls).empty())
    hunt_call->input_class = InputClass::arbitrary;
  return hunt_call;
}

std::optional<HuntCall> CallGenerator::next_new() {
  for (std::deque<HuntCall>* waiting : {&given_, &queue_}) {
    while (!waiting->empty()) {
      HuntCall hunt_call = std::move(waiting->front());
      waiting->pop_front();
      if (is_new(hunt_call)) return hunt_call;
    }
  }
  for (int draws = 0; draws < kDrawsForANewCall; ++draws) {
    HuntCall hunt_call = draw();
    if ((slow_cases_ == 0 || !has_huge_number(hunt_call.calls)) && can_be_made(hunt_call.calls) && is_new(hunt_call))
      return hunt_call;
  }
  return std::nullopt;
}

HuntCall CallGenerator::guess() {
  if (functional_guesser_ && (refused_outs_ < kRefusalsToGiveUp || random_.one_in(2)))
    return {{functional_guesser_->next()}, Purpose::outputs};
  return {{guesser_.next()}};
}

HuntCall CallGenerator::like(std::vector<Call> calls) const {
  if (!tested_.functional || refused_outs_ >= kRefusalsToGiveUp) return {std::move(calls)};
  calls.back() = without_outs(calls.back(), *tested_.functional);
  return {std::move(calls), Purpose::outputs};
}

HuntCall CallGenerator::draw() {
  const std::size_t choice = random_.index(16);
  if (bases_.empty() || (choice == 0 && kept_.empty())) return guess();
  const std::vector<Call>& base = bases_[random_.index(bases_.size())];
  const bool backward = may_have_backward() && random_.one_in(4);
  if (choice < 4) return like(with_kept(similar_calls(base, random_), base, kept_));
  if (choice >= 8)
    return {with_kept(varied_calls(base, random_), base, kept_), Purpose::variation, InputClass::arbitrary, backward};
  std::vector<Call> moved = in_any_layout(base, kept_, random_);
  const InputClass input_class = has_rearranged_tensor(moved) ? InputClass::equivalent : InputClass::arbitrary;
  return {std::move(moved), Purpose::form, input_class, backward};
}

bool CallGenerator::may_have_backward() const {
  const Schema& schema = tested_.listed.schema;
  return (has_backward_ || refused_backwards_ < kRefusalsToGiveUp) &&
         std::none_of(schema.arguments.begin(), schema.arguments.end(), is_out_argument);
}

void CallGenerator::learn(const HuntCall& hunt_call, const Result& result) {
  const bool passed = result.status == Status::pass;
  const bool refused = result.status == Status::rejected;
  slow_cases_ += result.too_slow || is_hang(result) ? 1 : 0;
  if (hunt_call.backward) {
    has_backward_ = has_backward_ || passed;
    refused_backwards_ += refused && hunt_call.purpose == Purpose::form ? 1 : 0;
  } else if (hunt_call.purpose == Purpose::outputs) {
    if (refused && hunt_call.calls.size() == 1) functional_guesser_->refused(hunt_call.calls[0], result.reason);
    auto call = passed ? with_outs(hunt_call.calls.back(), tested_.listed.schema, result.returned) : std::nullopt;
    refused_outs_ += passed && !call && bases_.empty() ? 1 : 0;
    if (!call) return;
    queue_.push_front({hunt_call.calls, Purpose::out, InputClass::equivalent});
    queue_.front().calls.back() = std::move(*call);
  } else if (passed && hunt_call.purpose != Purpose::form && hunt_call.purpose != Purpose::variation) {
    add_base(hunt_call);
  } else if (refused && bases_.empty() && hunt_call.calls.size() == 1) {
    refused_outs_ += hunt_call.purpose == Purpose::out ? 1 : 0;
    guesser_.refused(hunt_call.calls[0], result.reason);
  }
}

void CallGenerator::add_base(const HuntCall& hunt_call) {
  const bool is_given = hunt_call.purpose == Purpose::given;
  const bool thorough = bases_found_++ < kThoroughBases;
  if (bases_.size() < kMaxBases) {
    bases_.push_back(hunt_call.calls);
  } else {
    bases_[kThoroughBases + random_.index(kMaxBases - kThoroughBases)] = hunt_call.calls;
  }
  if (may_have_backward() && (thorough || is_given))
    (is_given ? given_ : queue_).push_back({hunt_call.calls, Purpose::form, hunt_call.input_class, true});
  for (std::vector<Call>& moved : thorough ? in_each_layout(hunt_call.calls, kept_) : std::vector<std::vector<Call>>())
    queue_.push_back({std::move(moved), Purpose::form, InputClass::equivalent});
  if (!compares_with_cpu_ || bases_found_ != 1) return;
  for (const std::vector<Call>& calls : in_each_dtype(hunt_call.calls))
    queue_.push_front({with_kept(calls, hunt_call.calls, kept_), Purpose::variation, InputClass::arbitrary});
}

bool CallGenerator::is_new(const HuntCall& hunt_call) {
  if (seen_.size() == kMaxRemembered) seen_.clear();
  return seen_.insert(stable_hash(join(format_calls(hunt_call.calls), " ")) + (hunt_call.backward ? 1 : 0)).second;
}

bool has_huge_number(std::vector<Call> calls) {
  constexpr double kHuge = 999;
  const auto is_huge = [](const Number& number) { return !(std::fabs(number.real) <= kHuge); };
  const std::vector<Slot> slots = slots_of(calls);
  return std::any_of(slots.begin(), slots.end(), [&](const Slot& slot) {
    const TensorSpec& spec = slot.value->tensor;
    return is_huge(slot.value->number) || spec.fill == Fill::some_inf ||
           std::any_of(spec.values.begin(), spec.values.end(), is_huge);
  });
}

}  // namespace memprobe
