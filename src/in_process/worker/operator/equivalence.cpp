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

Answer run_for_values(const Context& context, const OperatorRequest& request, const Program& program,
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
  std::vector<Piece> pieces = execution.results(request.may_be_unset);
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
                 std::uint64_t nudge = 0) {
  context.send(Heartbeat{});
  const HeapApi* heap = context.heap.api;
  if (heap != nullptr)
    heap->begin_run(
        {.tensor_alignment_bytes = request.tensor_alignment_bytes, .max_live_bytes = program.max_memory_bytes});
  Answer answer = run_for_values(context, request, program, nudge);
  if (heap != nullptr) heap->end_run();
  return answer;
}

/// What a kernel for another layout may lose, as a part of the largest element. It may sum in another order, or use a
/// quicker approximation.
double tolerance_of(Dtype dtype) {
  if (!is_known(dtype) || holds_integers(dtype)) return 0;
  const std::size_t bytes = info(info(dtype).stored_as).bytes;
  return bytes == 8 ? 1e-6 : (bytes == 4 ? 1e-3 : (bytes == 2 ? 0.05 : 0.25));
}

/// That of the coarsest input: the result cannot be better.
double tolerance_of(const Program& program) {
  double tolerance = 0;
  for (const Call& call : program.calls) {
    for (const Value& value : call.values)
      for_each_tensor(value,
                      [&](const TensorSpec& spec) { tolerance = std::max(tolerance, tolerance_of(spec.dtype)); });
  }
  return tolerance;
}

struct Distance {
  double largest = 0;
  std::size_t position = 0;
  std::size_t count = 0;  ///< of those beyond what is allowed
};

/// Where the plain result is no finite number, any other will do: kernels differ in what overflow leads to.
Distance distance_between(const Numbers& plain, const Numbers& other, double allowed) {
  if (plain.sizes != other.sizes || plain.values.size() != other.values.size()) return {INFINITY};
  Distance distance;
  for (std::size_t i = 0; i < plain.values.size(); ++i) {
    const double apart = std::isnan(other.values[i]) ? INFINITY : std::fabs(other.values[i] - plain.values[i]);
    if (!std::isfinite(plain.values[i]) || apart <= allowed) continue;
    ++distance.count;
    if (apart > distance.largest) distance = {apart, i, distance.count};
  }
  return distance;
}

double allowed_distance(const Numbers& plain, double input_tolerance) {
  if (!is_known(plain.dtype) || holds_integers(plain.dtype))
    return is_known(plain.dtype) && info(plain.dtype).category == Category::quantized ? 1 : 0;
  double largest = 0;
  for (const double value : plain.values)
    largest = std::isfinite(value) ? std::max(largest, std::fabs(value)) : largest;
  return largest * std::max(tolerance_of(plain.dtype), input_tolerance);
}

std::string describe_difference(const Numbers& plain, const Numbers& given, const Distance& distance) {
  constexpr const char* kPlain = "the same call on contiguous tensors and without out=";
  if (distance.count == 0)
    return fmt::format("{} has the shape {}, but {} in {}", given.name, format_shape(given.sizes),
                       format_shape(plain.sizes), kPlain);
  const std::size_t parts = info(plain.dtype).category == Category::complex ? 2 : 1;
  return fmt::format(
      "element {} of {} is {:.6g}, but {:.6g} in {}{}", distance.position / parts, given.name,
      given.values[distance.position], plain.values[distance.position], kPlain,
      distance.count == 1 ? "" : fmt::format("; {} of its {} numbers differ", distance.count, plain.values.size()));
}

class Comparison {
 public:
  Comparison(const Context& context, const OperatorRequest& request, std::vector<Numbers> plain)
      : context_(context), request_(request), plain_(std::move(plain)) {}

  void judge(const std::vector<Numbers>& given, OperatorEvidence& evidence) {
    const double tolerance = tolerance_of(request_.program);
    for (std::size_t i = 0; i < plain_.size() && !evidence.mismatch; ++i) {
      if (given.size() != plain_.size() || given[i].dtype != plain_[i].dtype) {
        evidence.not_compared = "the plain call gives results of another number or dtype";
        return;
      }
      const Distance distance = distance_between(plain_[i], given[i], allowed_distance(plain_[i], tolerance));
      if (distance.largest != 0 && !moves_by_itself(i, distance.largest))
        evidence.mismatch = {given[i].name, describe_difference(plain_[i], given[i], distance)};
    }
  }

 private:
  /// Whether the plain result moves about as far when the last bits of the inputs and the random state change.
  bool moves_by_itself(std::size_t index, double distance) {
    while (nudged_.size() < kNudgedRuns)
      nudged_.push_back(answer_of(context_, request_, *request_.plain, nudged_.size() + 1));
    const double least = holds_integers(plain_[index].dtype) ? 0 : std::min(distance, 1e30) * kShareOfNudge;
    return std::any_of(nudged_.begin(), nudged_.end(), [&](const Answer& answer) {
      const auto* all = std::get_if<std::vector<Numbers>>(&answer);
      return all == nullptr || all->size() != plain_.size() ||
             distance_between(plain_[index], (*all)[index], least).largest != 0;
    });
  }

  const Context& context_;
  const OperatorRequest& request_;
  std::vector<Numbers> plain_;
  std::vector<Answer> nudged_;
};

void compare_answers(const Context& context, const OperatorRequest& request, OperatorEvidence& evidence) {
  Answer plain = answer_of(context, request, *request.plain);
  const Answer given = std::holds_alternative<Thrown>(plain) ? plain : answer_of(context, request, request.program);
  if (const auto* thrown = std::get_if<Thrown>(&given)) {
    evidence.not_compared = "the plain call is refused: " + thrown->message;
    return;
  }
  Comparison(context, request, std::get<0>(std::move(plain))).judge(std::get<0>(given), evidence);
}

}  // namespace

void compare_with_plain(const Context& context, const OperatorRequest& request, OperatorEvidence& evidence) {
  try {
    compare_answers(context, request, evidence);
  } catch (const BrokenDevice& broken) {
    evidence.device_error = "in the runs that compare it with the plain call: " + broken.error;
  }
}

}  // namespace memprobe
