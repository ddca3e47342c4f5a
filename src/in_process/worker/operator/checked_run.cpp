#include "in_process/worker/operator/checked_run.h"

#include <algorithm>
#include <bit>
#include <set>

#include "common/base/errors.h"
#include "common/tensor/bind.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "in_process/worker/operator/equivalence.h"
#include "in_process/worker/operator/execution.h"
#include "in_process/worker/operator/input_watch.h"
#include "in_process/worker/operator/piece_bytes.h"
#include "in_process/worker/reference/roi_align.h"
#include "in_process/worker/reference/topk.h"

namespace memprobe {
namespace {

/// NaN as a float of any width, which no arithmetic absorbs, and -1 as an integer.
constexpr unsigned char kFill = 0xff;
/// For the bands of outputs in runs with that fill, so that an overrun shows whatever it writes.
constexpr unsigned char kOtherBandFill = 0xa5;

/// With more survivors than this, later cases would run short of guard pages.
constexpr std::uint64_t kMaxSurvivingBlocks = 6'000;

/// Beside an aligned tensor: NaN or -1, and then a large number, for code that drops one of them as `max` does.
constexpr std::array<unsigned char, 2> kPaddingMarks{0xff, 0x7e};
/// Each costs a run. Inputs are made first, so they are among them.
constexpr int kMaxTensorsToTell = 32;

/// How many runs must follow a change of fill or padding before it counts as the cause of a difference.
constexpr unsigned kRunsToConfirm = 16;

enum class Outputs { discard, keep };

/// What one run gave, in a form that can be compared with another's.
struct RunOutcome {
  bool threw = false;
  std::vector<std::uint64_t> digests;
  std::vector<Snapshot> snapshots;
  GuardStats stats;

  bool operator==(const RunOutcome& other) const { return threw == other.threw && digests == other.digests; }
};

class CheckedRun {
 public:
  CheckedRun(const Context& context, OperatorRequest request) : context_(context), request_(std::move(request)) {}

  OperatorEvidence run() {
    RunOutcome first = run_once({});
    while (drop_refused_gradient()) first = run_once({});
    if (faults_only_ || (evidence_.thrown && evidence_.thrown->out_of_memory)) return evidence_;
    if (context_.heap.fills) vary_the_heap(first);
    if (context_.back_end != nullptr) {
      evidence_.cpu_fallbacks = context_.back_end->take_fallbacks();
      if (!context_.heap.fills) run_once({.placement = Placement::against_previous_page});
      place_outputs({});
    }
    if (evidence_.device_error) return evidence_;
    // A fault in the CPU's run would take the evidence with it, so that run comes only after a clean one.
    if (request_.on_cpu && !has_damage()) compare_with_cpu(context_, request_, evidence_);
    if (request_.plain && !evidence_.mismatch && !evidence_.thrown && !evidence_.device_error)
      compare_with_plain(context_, request_, evidence_);
    return evidence_;
  }

 private:
  [[nodiscard]] bool has_damage() const {
    return evidence_.mismatch || !evidence_.overrun_inputs.empty() || !evidence_.overrun_outputs.empty() ||
           !evidence_.unset_outputs.empty();
  }

  /// On a back end, a run's fill and placement hold for the tensors that the operator makes there too. A band before
  /// one gives it an offset, which a kernel need not expect. So such a run counts only for what it overwrites.
  void place_outputs(const GuardRun& run) {
    outputs_have_offsets_ = run.placement == Placement::against_previous_page;
    context_.back_end->set_bands({outputs_have_offsets_ ? context_.band_bytes : 0, context_.band_bytes,
                                  run.fill == kFill ? kOtherBandFill : static_cast<unsigned char>(kBandFill),
                                  run.fill});
  }

  void check_output_bands(const std::vector<Piece>& outputs, const std::vector<Handle>& arguments) {
    std::set<const void*> known;
    for (const Handle& argument : arguments) {
      for (const Piece& piece : context_.torch->pieces(argument, "")) known.insert(piece.device_storage);
    }
    for (const Piece& piece : outputs) {
      if (!piece.on_gpu || element_count(piece.view.sizes) == 0 || !known.insert(piece.device_storage).second) continue;
      const adapter::BandState bands = context_.back_end->bands_of(piece);
      if (!bands.has_bands && runs_ == 0) evidence_.outputs_without_bands.push_back(piece.name);
      if (bands.is_written && evidence_.overrun_outputs.empty())
        evidence_.overrun_outputs.push_back({.name = piece.name,
                                             .size_bytes = bands.size_bytes,
                                             .offset_bytes = bands.offset_bytes,
                                             .elements = 1,
                                             .step = chain_step_});
    }
  }

  [[nodiscard]] bool leaves_the_device(const std::vector<Piece>& outputs, const std::vector<Handle>& arguments) const {
    const auto is_on_host = [](const Piece& piece) { return piece.device_storage != nullptr && !piece.on_gpu; };
    const std::vector<Piece> first =
        arguments.empty() ? std::vector<Piece>() : context_.torch->pieces(arguments[0], "");
    return !first.empty() && first[0].on_gpu && !outputs.empty() && std::ranges::all_of(outputs, is_on_host);
  }

  void check_device_outputs(const Execution& execution, const std::vector<Handle>& arguments, bool has_gradients) {
    check_output_bands(execution.results({}), arguments);
    if (has_gradients) check_output_bands(execution.gradients(), arguments);
    evidence_.results_are_on_host = leaves_the_device(execution.results({}), arguments);
  }

  /// Autograd names an argument that has no derivative. Says whether there was one to leave out.
  bool drop_refused_gradient() {
    Program& program = request_.program;
    const std::string message = program.backward && evidence_.thrown ? evidence_.thrown->message : "";
    if (message.find("derivative") == std::string::npos && message.find("differentiable") == std::string::npos)
      return false;
    for (const Call& call : program.calls) {
      for (const Parameter& parameter : call.schema.arguments) {
        if (message.find("'" + parameter.name + "'") == std::string::npos ||
            std::count(program.without_gradient.begin(), program.without_gradient.end(), parameter.name) != 0)
          continue;
        program.without_gradient.push_back(parameter.name);
        evidence_ = {.without_gradient = program.without_gradient};
        if (request_.plain) request_.plain->without_gradient = program.without_gradient;
        return true;
      }
    }
    return false;
  }

  void vary_the_heap(const RunOutcome& first) {
    const RunOutcome second = run_once({.placement = Placement::against_previous_page, .fill = kFill});
    if (first != second) confirm_difference();
    evidence_.placement_decides_throw =
        first.threw != second.threw && !evidence_.fill_decides_throw && context_.back_end == nullptr;
    if (request_.vary_padding && !evidence_.nondeterministic) look_into_padding(first);
  }

  /// Addresses and hidden state move results too, so only a difference that follows the fill alone counts. The fills
  /// take turns in Thue-Morse order, which no counter inside an operator keeps step with.
  void confirm_difference() {
    const RunOutcome zeroed = run_once({}, Outputs::keep);
    const RunOutcome filled = run_once({.fill = kFill}, Outputs::keep);
    if (zeroed == filled) return;
    const auto unset = [&](bool only_unwritten) {
      std::vector<BufferDamage> found;
      for (std::size_t i = 0; i < std::min(zeroed.snapshots.size(), filled.snapshots.size()); ++i) {
        if (zeroed.digests[i] == filled.digests[i]) continue;
        if (auto damage = locate_unset(zeroed.snapshots[i], filled.snapshots[i], kFill, only_unwritten))
          found.push_back(*damage);
      }
      return found;
    };
    // An element that holds the fill itself needs little proof; one that merely differs could be a race's doing.
    const std::vector<BufferDamage> unwritten = unset(true);
    const unsigned runs = unwritten.empty() ? kRunsToConfirm : 4;
    for (unsigned run = 2; run < runs && !evidence_.nondeterministic; ++run) {
      const bool with_fill = std::popcount(run) % 2 == 1;
      evidence_.nondeterministic =
          run_once(with_fill ? GuardRun{.fill = kFill} : GuardRun{}) != (with_fill ? filled : zeroed);
    }
    evidence_.unset_outputs = evidence_.nondeterministic ? unwritten : unset(false);
    evidence_.fill_decides_throw = !evidence_.nondeterministic && zeroed.threw != filled.threw;
    // Noise can hit the two fills by chance in an element as narrow as a byte, but hardly in most of them.
    if (evidence_.nondeterministic) {
      std::erase_if(evidence_.unset_outputs, [](const BufferDamage& damage) {
        return damage.size_bytes < 4 * damage.total_elements && 64 * damage.elements < damage.total_elements + 192;
      });
    }
  }

  /// No guard page sees a read between an aligned tensor's end and the next aligned address, but its effect shows.
  void look_into_padding(const RunOutcome& usual) {
    for (const unsigned char byte : kPaddingMarks) {
      const RunOutcome marked = run_once({.mark = {byte}});
      if (marked == usual) continue;
      for (unsigned run = 2; run < kRunsToConfirm && !evidence_.nondeterministic; ++run) {
        const bool with_mark = std::popcount(run) % 2 == 1;
        evidence_.nondeterministic =
            run_once(with_mark ? GuardRun{.mark = {byte}} : GuardRun{}) != (with_mark ? marked : usual);
      }
      if (!evidence_.nondeterministic) evidence_.padding_read = tensor_read_past(byte, usual);
      return;
    }
  }

  /// The first tensor whose padding alone changes the outcome. It has no name when there is none.
  BufferDamage tensor_read_past(unsigned char byte, const RunOutcome& usual) {
    for (int tensor = 0; tensor < std::min(usual.stats.padded_tensors, kMaxTensorsToTell); ++tensor) {
      const RunOutcome marked = run_once({.mark = {byte, tensor}});
      if (marked == usual) continue;
      const BlockRecord& block = marked.stats.marked_tensor;
      return {block.name[0] != 0 ? block.name.data() : "temporary", block.size_bytes,
              static_cast<std::int64_t>(block.size_bytes), 1};
    }
    return {};
  }

  /// `run` gives the placement, fill and mark; the request gives the rest.
  RunOutcome run_once(GuardRun run, Outputs outputs = Outputs::discard) {
    if (runs_ != 0) context_.send(Heartbeat{});
    const HeapApi* heap = context_.heap.api;
    const Program& program = request_.program;
    run.trace = request_.trace;
    run.tensor_alignment_bytes = request_.tensor_alignment_bytes;
    run.max_live_bytes = program.max_memory_bytes;
    run.squeeze = request_.squeeze;
    run.spared_serial = request_.spared_serial;
    if (context_.back_end != nullptr) place_outputs(run);
    if (heap != nullptr) heap->begin_run(run);
    RunOutcome outcome;
    std::optional<Execution> execution(std::in_place, context_, program, program.seed);
    for (std::size_t step = 0; step < program.calls.size() && !outcome.threw; ++step)
      run_step(*execution, step, outputs, outcome);
    if (runs_++ == 0 || execution->call_seconds() < evidence_.call_seconds)
      evidence_.call_seconds = execution->call_seconds();
    announce_step(-1);
    // An operator that freed a tensor's storage shows only when the tensor goes.
    if (context_.heap.only_during_calls) heap->operator_runs(true);
    execution.reset();
    if (context_.heap.only_during_calls) heap->operator_runs(false);
    if (heap == nullptr) return outcome;
    outcome.stats = heap->end_run();
    add_stats(outcome.stats, heap->refused_bytes());
    return outcome;
  }

  void add_stats(const GuardStats& stats, std::uint64_t refused_bytes) {
    evidence_.guarded_blocks = std::max(evidence_.guarded_blocks, stats.guarded_blocks);
    evidence_.canary_blocks = std::max(evidence_.canary_blocks, stats.canary_blocks);
    evidence_.reused_slots = std::max(evidence_.reused_slots, stats.reused_slots);
    evidence_.refused_bytes = std::max(evidence_.refused_bytes, refused_bytes);
    evidence_.slack_needs = stats.slack_needs;
    evidence_.needs_fresh_process =
        stats.surviving_blocks > kMaxSurvivingBlocks || stats.surviving_squeezed_blocks != 0;
  }

  void announce_step(int step) {
    if (request_.program.calls.size() == 1) return;
    chain_step_ = step;
    context_.send(StepStarted{step});
  }

  void run_step(Execution& execution, std::size_t step, Outputs outputs, RunOutcome& outcome) {
    announce_step(static_cast<int>(step));
    const Schema& schema = request_.program.calls[step].schema;
    const std::vector<Handle>& arguments = execution.prepare();
    std::optional<InputWatch> inputs;
    if (!faults_only_) inputs.emplace(context_, request_.program.calls[step], arguments);
    for (std::size_t i = 0; request_.trace && i < arguments.size(); ++i) {
      const Parameter& parameter = schema.arguments[i];
      name_blocks(context_.torch->pieces(arguments[i], parameter.name),
                  parameter.written ? BufferRole::output : BufferRole::input);
    }
    if (!evidence_.overlap) evidence_.overlap = find_overlap(context_, request_.program.calls[step], arguments);
    auto thrown = execution.invoke();
    evidence_.device_error = execution.device_error();
    for (std::size_t i = 0; i < schema.returns.size() && !thrown && request_.trace; ++i)
      name_blocks(execution.output(i), BufferRole::output);
    const bool is_last = step + 1 == request_.program.calls.size();
    if (is_last && !thrown && request_.describes_outputs && runs_ == 0) describe_outputs(execution, schema);
    const bool goes_back = is_last && request_.program.backward && !thrown && !evidence_.device_error;
    if (goes_back) {
      thrown = execution.backward();
      evidence_.device_error = execution.device_error();
      if (!thrown && request_.trace) name_blocks(execution.gradients(), BufferRole::output);
    }
    outcome.threw = thrown || evidence_.device_error;
    if (evidence_.device_error) return;
    if (thrown && !evidence_.thrown && !outputs_have_offsets_) evidence_.thrown = std::move(thrown);
    if (faults_only_) return;

    const std::size_t digests_before = outcome.digests.size();
    if (!outcome.threw) record_outputs(execution.results(request_.may_be_unset), outputs, outcome);
    if (goes_back && !outcome.threw) record_gradients(execution, outputs, outcome);
    inputs->check(execution, chain_step_, evidence_);
    if (context_.back_end != nullptr && !outcome.threw) check_device_outputs(execution, arguments, goes_back);
    if (!outcome.threw && !outputs_have_offsets_ && outcome.digests.size() > digests_before &&
        outcome.digests != judged_digests_) {
      judged_digests_ = outcome.digests;
      judge(execution, arguments);
    }
  }

  void record_outputs(const std::vector<Piece>& pieces, Outputs outputs, RunOutcome& outcome) {
    for (const Piece& piece : fetched(context_, pieces)) {
      evidence_.opaque_output = evidence_.opaque_output || piece.opaque;
      outcome.digests.push_back(element_digest(piece));
      if (outputs == Outputs::keep) outcome.snapshots.emplace_back(take_snapshot(piece)).step = chain_step_;
      if (context_.heap.undefined_bits != nullptr) find_undefined_elements(piece);
    }
  }

  /// valgrind knows each unset bit, so one run tells what two fills would have given.
  void find_undefined_elements(const Piece& piece) {
    Snapshot zeroed = take_snapshot(piece);
    zeroed.step = chain_step_;
    const std::string unset = context_.heap.undefined_bits(zeroed.bytes);
    if (unset.find_first_not_of('\0') == std::string::npos) return;
    Snapshot filled = zeroed;
    for (std::size_t i = 0; i < unset.size(); ++i) {
      zeroed.bytes[i] = static_cast<char>(zeroed.bytes[i] & ~unset[i]);
      filled.bytes[i] = static_cast<char>(filled.bytes[i] | unset[i]);
    }
    if (auto damage = locate_unset(zeroed, filled, kFill, false)) {
      damage->never_written = false;  // valgrind does not tell unset bits from those computed from them
      evidence_.unset_outputs.push_back(*damage);
    }
  }

  void record_gradients(const Execution& execution, Outputs outputs, RunOutcome& outcome) {
    record_outputs(execution.gradients(), outputs, outcome);
    if (const auto changed = runs_ == 0 ? execution.changed_output_gradient() : std::nullopt)
      evidence_.modified_inputs.push_back(*changed);
  }

  /// An output that is not made of dense tensors stays `omitted`.
  void describe_outputs(const Execution& execution, const Schema& schema) {
    for (std::size_t i = 0; i < schema.returns.size(); ++i) {
      Value list{.kind = Value::Kind::list};
      for (const Piece& piece : execution.output(i)) {
        if (!piece.opaque && is_known(piece.view.dtype))
          list.items.push_back(tensor_value({.dtype = piece.view.dtype,
                                             .shape = piece.view.sizes,
                                             .on_cpu = context_.accelerator != nullptr && !piece.on_gpu}));
      }
      const bool is_list = schema.returns[i].type.ends_with("[]");
      evidence_.returned.push_back(is_list ? list : (list.items.size() == 1 ? list.items[0] : Value()));
    }
  }

  void name_blocks(const std::vector<Piece>& pieces, BufferRole role) const {
    for (const Piece& piece : pieces) {
      const std::uint64_t serial = context_.heap.api != nullptr
                                       ? (piece.on_gpu ? 0 : context_.heap.api->serial_of(piece.storage))
                                       : piece.gpu_address;
      if (serial != 0)
        context_.send(NamedBlock{serial, piece.name, role, piece.element_bytes, chain_step_, piece.storage_bytes});
    }
  }

  void judge(const Execution& execution, const std::vector<Handle>& arguments) {
    if (evidence_.mismatch || (!request_.topk && !request_.roi_align)) return;
    const auto only = [&](const std::vector<Piece>& pieces) {
      if (pieces.size() != 1 || pieces[0].opaque) throw CannotCheck("the reference can judge only dense tensors");
      return fetched(context_, pieces)[0];
    };
    const Piece source = only(context_.torch->pieces(arguments[0], ""));
    const Piece output = only(execution.output(0));
    const Piece other = only(request_.topk ? execution.output(1) : context_.torch->pieces(arguments[1], ""));
    evidence_.mismatch = request_.topk ? check_topk(*request_.topk, source.view, output.view, other.view)
                                       : check_roi_align(*request_.roi_align, source.view, other.view, output.view);
  }

  const Context& context_;
  OperatorRequest request_;
  const bool faults_only_ = request_.squeeze != Squeeze::none || request_.spared_serial != 0;
  OperatorEvidence evidence_;
  std::vector<std::uint64_t> judged_digests_;
  unsigned runs_ = 0;
  int chain_step_ = -1;
  bool outputs_have_offsets_ = false;
};

}  // namespace

OperatorEvidence run_checked(const Context& context, const OperatorRequest& request) {
  if (context.back_end == nullptr) return CheckedRun(context, request).run();
  context.back_end->take_fallbacks();
  OperatorEvidence evidence = CheckedRun(context, request).run();
  context.back_end->set_bands({});
  return evidence;
}

}  // namespace memprobe
