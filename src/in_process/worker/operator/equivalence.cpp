#include "in_process/worker/operator/equivalence.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/tensor/elements.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_data.h"
#include "in_process/worker/operator/execution.h"
#include "in_process/worker/operator/piece_bytes.h"

namespace memprobe {
namespace {

/// A difference is put down to rounding, a tie or chance when nudged inputs move the result by this part of it.
constexpr double kShareOfNudge = 1.0 / 16;
constexpr std::uint64_t kNudgedRuns = 6;

/// One tensor or number that a run gave, in row-major order. A complex element is two numbers.
struct Numbers {
  std::string name;
  Dtype dtype = Dtype::f32;
  Shape sizes;
  std::vector<double> values;
  std::vector<std::int64_t> integers;  ///< the same values, where a double might round them
};

/// Nothing more can be run on the GPU.
struct BrokenDevice {
  std::string error;
};

using Answer = std::variant<std::vector<Numbers>, Thrown>;

Numbers numbers_of(const Piece& piece) {
  Numbers numbers{piece.name, piece.view.dtype, piece.view.sizes};
  if (piece.opaque || !is_known(piece.view.dtype)) return numbers;
  TensorView view = piece.view;
  if (info(view.dtype).category == Category::complex) {
    for (std::int64_t& stride : view.strides) stride *= 2;
    view = {info(view.dtype).stored_as, view.data, view.sizes, view.strides};
    view.sizes.push_back(2);
    view.strides.push_back(1);
  }
  numbers.values = load_all(view);
  if (info(view.dtype).stored_as == Dtype::i64) numbers.integers = load_all<std::int64_t>(view);
  for (std::size_t i = 0; i < numbers.values.size(); ++i)
    numbers.values[i] *= piece.negated != (piece.conjugated && i % 2 == 1) ? -1 : 1;
  return numbers;
}

/// Where elements share their memory, autograd may spread their gradient over them in any way.
bool is_gradient_of_overlap(const Piece& piece, const Program& program) {
  bool overlaps = false;
  for (const Call& call : program.calls) {
    for (std::size_t i = 0; i < call.values.size(); ++i) {
      if (!piece.name.starts_with(call.schema.arguments[i].name + ".grad")) continue;
      for_each_tensor(call.values[i], [&](const TensorSpec& spec) {
        overlaps = overlaps || stored_count(spec) != element_count(spec.shape) ||
                   std::cmp_less(span_of(spec.shape, geometry_of(spec).strides), element_count(spec.shape));
      });
    }
  }
  return overlaps;
}

/// What a call's results are compared with.
struct Yardstick {
  const Context& context;
  const Program& program;
  std::vector<OutputIndex> left_out;
  bool is_cpu = false;

  [[nodiscard]] const char* name() const {
    return is_cpu ? "on the CPU" : "in the same call on contiguous tensors and without out=";
  }
};

Answer run_for_values(const Context& context, const std::vector<OutputIndex>& left_out, const Program& program,
                      std::uint64_t nudge) {
  Execution execution(context, program, program.seed, nudge);
  const auto unless_broken = [&](std::optional<Thrown> thrown) {
    if (const auto& error = execution.device_error()) throw BrokenDevice{*error};
    return thrown;
  };
  for (std::size_t step = 0; step < program.calls.size(); ++step) {
    execution.prepare();
    if (auto thrown = unless_broken(execution.invoke())) return *thrown;
  }
  std::vector<Piece> pieces = execution.results(left_out);
  if (program.backward) {
    if (auto thrown = unless_broken(execution.backward())) return *thrown;
    for (Piece& piece : execution.gradients()) {
      if (!is_gradient_of_overlap(piece, program)) pieces.push_back(std::move(piece));
    }
  }
  std::vector<Numbers> all;
  for (const Piece& piece : fetched(context, pieces)) all.push_back(numbers_of(piece));
  return all;
}

Answer answer_of(const Context& context, const OperatorRequest& request, const Program& program,
                 const Yardstick& yardstick, std::uint64_t nudge = 0) {
  const bool is_on_cpu = yardstick.is_cpu && context.accelerator == nullptr;
  if (is_on_cpu) context.send(StepStarted{StepStarted::kOnCpu});
  context.send(Heartbeat{});
  const HeapApi* heap = context.heap.api;
  if (heap != nullptr)
    heap->begin_run(
        {.tensor_alignment_bytes = request.tensor_alignment_bytes, .max_live_bytes = program.max_memory_bytes});
  Answer answer = run_for_values(context, yardstick.left_out, program, nudge);
  if (heap != nullptr) heap->end_run();
  if (is_on_cpu) context.send(StepStarted{});
  return answer;
}

/// What a kernel for another layout may lose, as a part of the largest element. It may sum in another order, or use a
/// quicker approximation. A device gets less, as it has the very same call.
double tolerance_of(Dtype dtype, bool is_cpu) {
  if (!is_known(dtype) || holds_integers(dtype)) return 0;
  const std::size_t bytes = info(info(dtype).stored_as).bytes;
  if (is_cpu && bytes >= 4) return bytes == 8 ? 1e-9 : 1e-4;
  if (is_cpu && info(dtype).stored_as == Dtype::f16) return 0.01;
  return bytes == 8 ? 1e-6 : (bytes == 4 ? 1e-3 : (bytes == 2 ? 0.05 : 0.25));
}

/// That of the coarsest input: the result cannot be better.
double tolerance_of(const Program& program, bool is_cpu) {
  double tolerance = 0;
  for (const Call& call : program.calls) {
    for (const Value& value : call.values)
      for_each_tensor(
          value, [&](const TensorSpec& spec) { tolerance = std::max(tolerance, tolerance_of(spec.dtype, is_cpu)); });
  }
  return tolerance;
}

/// A kernel that sums squares in a wider type stays finite where another does not.
bool may_overflow_midway(const Program& program) {
  bool may = false;
  const auto look_at = [&](const TensorSpec& spec) {
    const double large = spec.dtype == Dtype::f16 ? 100 : 1e15;
    may = may || std::ranges::any_of(spec.values, [&](const Number& one) {
            return !holds_integers(spec.dtype) && std::isfinite(one.real) && std::fabs(one.real) > large;
          });
  };
  for (const Call& call : program.calls) {
    for (const Value& value : call.values) for_each_tensor(value, look_at);
  }
  return may;
}

struct Distance {
  double largest = 0;
  std::size_t position = 0;
  std::size_t count = 0;  ///< of those beyond what is allowed
};

/// Kernels differ in whether an overflow leads to an infinity or to NaN.
bool is_alike_beyond_finite(double plain, double other) {
  return !std::isfinite(other) && (std::isnan(plain) || std::isnan(other) || plain == other);
}

/// Where the plain result is no finite number, any other will do unless `minds_specials`.
Distance distance_between(const Numbers& plain, const Numbers& other, double allowed, bool minds_specials) {
  if (plain.sizes != other.sizes || plain.values.size() != other.values.size()) return {INFINITY};
  Distance distance;
  for (std::size_t i = 0; i < plain.values.size(); ++i) {
    double apart = std::isnan(other.values[i]) ? INFINITY : std::fabs(other.values[i] - plain.values[i]);
    if (i < std::min(plain.integers.size(), other.integers.size()) && plain.integers[i] != other.integers[i])
      apart = std::max(apart, 1.0);
    if (!std::isfinite(plain.values[i]))
      apart = minds_specials && !is_alike_beyond_finite(plain.values[i], other.values[i]) ? INFINITY : 0;
    if (apart <= allowed) continue;
    ++distance.count;
    if (apart > distance.largest) distance = {apart, i, distance.count};
  }
  return distance;
}

double allowed_distance(const Numbers& plain, double input_tolerance, bool is_cpu) {
  if (!is_known(plain.dtype) || holds_integers(plain.dtype))
    return is_known(plain.dtype) && info(plain.dtype).category == Category::quantized ? 1 : 0;
  double largest = 0;
  for (const double value : plain.values)
    largest = std::isfinite(value) ? std::max(largest, std::fabs(value)) : largest;
  // A device may flush what is below the least normal number to zero.
  const double least_normal = info(plain.dtype).stored_as == Dtype::f16 ? 0x1p-14 : 0x1p-126;
  return std::max(largest * std::max(tolerance_of(plain.dtype, is_cpu), input_tolerance), is_cpu ? least_normal : 0);
}

std::string element_text(const Numbers& numbers, std::size_t position) {
  if (!numbers.integers.empty()) return std::to_string(numbers.integers[position]);
  const bool needs_digits = holds_integers(numbers.dtype) || info(numbers.dtype).stored_as == Dtype::f64;
  return fmt::format("{:.{}g}", numbers.values[position], needs_digits ? 12 : 6);
}

std::string describe_difference(const Numbers& plain, const Numbers& given, const Distance& distance,
                                const Yardstick& yardstick) {
  if (distance.count == 0)
    return fmt::format("{} has the shape {}, but {} {}", given.name, format_shape(given.sizes),
                       format_shape(plain.sizes), yardstick.name());
  const std::size_t parts = info(plain.dtype).category == Category::complex ? 2 : 1;
  return fmt::format(
      "element {} of {} is {}, but {} {}{}", distance.position / parts, given.name,
      element_text(given, distance.position), element_text(plain, distance.position), yardstick.name(),
      distance.count == 1 ? "" : fmt::format("; {} of its {} numbers differ", distance.count, plain.values.size()));
}

const char* kind_of_values(Dtype dtype) {
  return dtype == Dtype::boolean ? "booleans" : (is_known(dtype) && holds_integers(dtype) ? "integers" : "floats");
}

class Comparison {
 public:
  Comparison(const OperatorRequest& request, const Yardstick& yardstick, std::vector<Numbers> plain)
      : request_(request), yardstick_(yardstick), plain_(std::move(plain)) {}

  [[nodiscard]] bool is_comparable(const std::vector<Numbers>& given) const {
    return std::ranges::equal(given, plain_, [&](const Numbers& one, const Numbers& plain) {
      return one.dtype == plain.dtype || (yardstick_.is_cpu && is_known(one.dtype) && is_known(plain.dtype));
    });
  }

  std::optional<Mismatch> mismatch_in(const std::vector<Numbers>& given) {
    const bool is_cpu = yardstick_.is_cpu;
    const double tolerance = tolerance_of(request_.program, is_cpu);
    for (std::size_t i = 0; i < plain_.size(); ++i) {
      if (given[i].dtype != plain_[i].dtype)
        return Mismatch{given[i].name,
                        fmt::format("{} is {}, but {} {}", given[i].name, name_of(given[i].dtype),
                                    name_of(plain_[i].dtype), yardstick_.name()),
                        "dtype"};
      const Distance distance =
          distance_between(plain_[i], given[i], allowed_distance(plain_[i], tolerance, is_cpu), minds_specials_);
      if (distance.largest != 0 && !moves_by_itself(i, distance.largest))
        return Mismatch{given[i].name, describe_difference(plain_[i], given[i], distance, yardstick_),
                        is_cpu ? (distance.count == 0 ? "shape" : kind_of_values(plain_[i].dtype)) : ""};
    }
    return std::nullopt;
  }

 private:
  /// Whether the plain result moves about as far when the last bits of the inputs and the random state change.
  bool moves_by_itself(std::size_t index, double distance) {
    Program plain = yardstick_.program;
    plain.plain = true;
    while (nudged_.size() < kNudgedRuns)
      nudged_.push_back(answer_of(yardstick_.context, request_, plain, yardstick_, nudged_.size() + 1));
    const double least = holds_integers(plain_[index].dtype) ? 0 : std::min(distance, 1e30) * kShareOfNudge;
    return std::any_of(nudged_.begin(), nudged_.end(), [&](const Answer& answer) {
      const auto* all = std::get_if<std::vector<Numbers>>(&answer);
      return all == nullptr || all->size() != plain_.size() ||
             distance_between(plain_[index], (*all)[index], least, minds_specials_).largest != 0;
    });
  }

  const OperatorRequest& request_;
  const Yardstick& yardstick_;
  std::vector<Numbers> plain_;
  std::vector<Answer> nudged_;
  bool minds_specials_ = yardstick_.is_cpu && !may_overflow_midway(request_.program);
};

/// Returns why the two could not be compared, if so.
std::string compare_answers(const Context& context, const OperatorRequest& request, const Yardstick& yardstick,
                            OperatorEvidence& evidence) try {
  const std::string other = yardstick.is_cpu ? "the call on the CPU" : "the plain call";
  Answer plain = answer_of(yardstick.context, request, yardstick.program, yardstick);
  const Answer given =
      std::holds_alternative<Thrown>(plain) ? plain : answer_of(context, request, request.program, yardstick);
  if (const auto* thrown = std::get_if<Thrown>(&given)) return other + " is refused: " + thrown->message;
  Comparison comparison(request, yardstick, std::get<0>(std::move(plain)));
  if (!comparison.is_comparable(std::get<0>(given))) return other + " gives results of another number or dtype";
  evidence.mismatch = comparison.mismatch_in(std::get<0>(given));
  if (!evidence.mismatch || !yardstick.is_cpu) return "";

  Context without_bands = context;
  without_bands.band_bytes = 0;
  const Answer bare = answer_of(without_bands, request, request.program, yardstick);
  const auto* numbers = std::get_if<0>(&bare);
  if (numbers != nullptr && comparison.is_comparable(*numbers) && !comparison.mismatch_in(*numbers))
    evidence.mismatch->what +=
        ". It is right when the inputs have no guard bands, so the kernel reads beside an input, or overlooks its "
        "storage offset";
  return "";
} catch (const BrokenDevice& broken) {
  evidence.device_error =
      fmt::format("in the runs that compare it with the {}: {}", yardstick.is_cpu ? "CPU" : "plain call", broken.error);
  return "";
}

/// A chain's later inputs are not known beforehand.
bool first_input_has_ties(const Context& cpu, const Program& program) {
  Execution execution(cpu, program, program.seed);
  const std::vector<Piece> pieces = cpu.torch->pieces(execution.prepare().at(0), "");
  if (program.calls.size() != 1 || pieces.size() != 1) return true;
  std::vector<double> values = numbers_of(pieces[0]).values;
  if (std::ranges::any_of(values, [](double value) { return std::isnan(value); })) return true;
  std::ranges::sort(values);
  return std::ranges::adjacent_find(values) != values.end();
}

}  // namespace

void compare_with_plain(const Context& context, const OperatorRequest& request, OperatorEvidence& evidence) {
  evidence.not_compared =
      compare_answers(context, request, {context, request.plain.value(), request.may_be_unset}, evidence);
}

void compare_with_cpu(const Context& context, const OperatorRequest& request, OperatorEvidence& evidence) {
  const Context cpu{context.heap, context.torch, context.send};
  Yardstick yardstick{cpu, request.on_cpu.value(), request.may_be_unset, true};
  yardstick.left_out.insert(yardstick.left_out.end(), request.may_differ.begin(), request.may_differ.end());
  if (evidence.thrown) {
    evidence.cpu_takes_it = answer_of(cpu, request, yardstick.program, yardstick).index() == 0;
    return;
  }
  evidence.has_ties = !request.follow_ties.empty() && first_input_has_ties(cpu, yardstick.program);
  if (evidence.has_ties)
    yardstick.left_out.insert(yardstick.left_out.end(), request.follow_ties.begin(), request.follow_ties.end());
  evidence.not_compared_with_cpu = evidence.has_ties && request.program.backward
                                       ? "its gradient follows a choice among equal elements"
                                       : compare_answers(context, request, yardstick, evidence);
}

}  // namespace memprobe
