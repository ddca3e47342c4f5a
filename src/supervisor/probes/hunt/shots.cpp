#include "supervisor/probes/hunt/shots.h"

#include <algorithm>
#include <cmath>

#include "common/tensor/dtype.h"
#include "supervisor/explore/call_edits.h"
#include "supervisor/explore/equivalent_calls.h"
#include "supervisor/explore/tensor_edits.h"
#include "supervisor/probes/op/exemptions.h"

namespace memprobe {
namespace {

using Purpose = Shot::Purpose;

constexpr std::size_t kMaxBases = 32;
/// This many bases are tried in every layout, and the later ones in some.
constexpr std::size_t kThoroughBases = 2;
constexpr int kDrawsForANewCall = 50;
/// Beyond this many calls a repeat does no harm, and memory stays flat.
constexpr std::size_t kMaxRemembered = 50'000;
constexpr int kRefusalsToGiveUp = 3;

std::uint64_t seed_for(const Quarry& quarry, const Settings& settings) {
  return random_at(settings.seed, stable_hash(quarry.listed.schema.name));
}

}  // namespace

Shots::Shots(const Quarry& quarry, const Settings& settings)
    : quarry_(quarry),
      kept_(settings.keep),
      random_(seed_for(quarry, settings)),
      guesser_(quarry.listed.schema, quarry.listed.backends, random_.bits(), settings.gpu.has_value()) {
  if (quarry.functional)
    functional_guesser_.emplace(*quarry.functional, quarry.listed.backends, random_.bits(), settings.gpu.has_value());
  for (const Program& program : quarry.given) {
    given_.push_back({program.calls, Purpose::given, InputClass::given});
    if (program.backward) given_.push_back({program.calls, Purpose::form, InputClass::given, true});
  }
  for (const Program& program : quarry.given_functional) queue_.push_back({program.calls, Purpose::outputs});
}

std::optional<Shot> Shots::next() {
  std::optional<Shot> shot = next_new();
  if (shot && shot->input_class == InputClass::equivalent && !reason_to_differ(shot->calls).empty())
    shot->input_class = InputClass::arbitrary;
  return shot;
}

std::optional<Shot> Shots::next_new() {
  for (std::deque<Shot>* waiting : {&given_, &queue_}) {
    while (!waiting->empty()) {
      Shot shot = std::move(waiting->front());
      waiting->pop_front();
      if (is_new(shot)) return shot;
    }
  }
  for (int draws = 0; draws < kDrawsForANewCall; ++draws) {
    Shot shot = draw();
    if ((slow_cases_ == 0 || !has_huge_number(shot.calls)) && can_be_made(shot.calls) && is_new(shot)) return shot;
  }
  return std::nullopt;
}

Shot Shots::guess() {
  if (functional_guesser_ && (refused_outs_ < kRefusalsToGiveUp || random_.one_in(2)))
    return {{functional_guesser_->next()}, Purpose::outputs};
  return {{guesser_.next()}};
}

Shot Shots::like(std::vector<Call> calls) const {
  if (!quarry_.functional || refused_outs_ >= kRefusalsToGiveUp) return {std::move(calls)};
  calls.back() = without_outs(calls.back(), *quarry_.functional);
  return {std::move(calls), Purpose::outputs};
}

Shot Shots::draw() {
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

bool Shots::may_have_backward() const {
  const Schema& schema = quarry_.listed.schema;
  return (has_backward_ || refused_backwards_ < kRefusalsToGiveUp) &&
         std::none_of(schema.arguments.begin(), schema.arguments.end(), is_out_argument);
}

void Shots::learn(const Shot& shot, const Result& result) {
  const bool passed = result.status == Status::pass;
  const bool refused = result.status == Status::rejected;
  slow_cases_ += !result.findings.empty() && result.findings[0].kind == FindingKind::hang ? 1 : 0;
  if (shot.backward) {
    has_backward_ = has_backward_ || passed;
    refused_backwards_ += refused && shot.purpose == Purpose::form ? 1 : 0;
  } else if (shot.purpose == Purpose::outputs) {
    if (refused && shot.calls.size() == 1) functional_guesser_->refused(shot.calls[0], result.reason);
    auto call = passed ? with_outs(shot.calls.back(), quarry_.listed.schema, result.returned) : std::nullopt;
    refused_outs_ += passed && !call && bases_.empty() ? 1 : 0;
    if (!call) return;
    queue_.push_front({shot.calls, Purpose::out, InputClass::equivalent});
    queue_.front().calls.back() = std::move(*call);
  } else if (passed && shot.purpose != Purpose::form && shot.purpose != Purpose::variation) {
    add_base(shot);
  } else if (refused && bases_.empty() && shot.calls.size() == 1) {
    refused_outs_ += shot.purpose == Purpose::out ? 1 : 0;
    guesser_.refused(shot.calls[0], result.reason);
  }
}

void Shots::add_base(const Shot& shot) {
  const bool is_given = shot.purpose == Purpose::given;
  const bool thorough = bases_found_++ < kThoroughBases;
  if (bases_.size() < kMaxBases) {
    bases_.push_back(shot.calls);
  } else {
    bases_[kThoroughBases + random_.index(kMaxBases - kThoroughBases)] = shot.calls;
  }
  if (may_have_backward() && (thorough || is_given))
    (is_given ? given_ : queue_).push_back({shot.calls, Purpose::form, shot.input_class, true});
  for (std::vector<Call>& moved : thorough ? in_each_layout(shot.calls, kept_) : std::vector<std::vector<Call>>())
    queue_.push_back({std::move(moved), Purpose::form, InputClass::equivalent});
}

bool Shots::is_new(const Shot& shot) {
  if (seen_.size() == kMaxRemembered) seen_.clear();
  return seen_.insert(stable_hash(join(format_calls(shot.calls), " ")) + (shot.backward ? 1 : 0)).second;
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
