#include "supervisor/probes/op/operator_judge.h"

#include <fmt/format.h>

#include "common/tensor/tensor_data.h"
#include "supervisor/probes/op/exemptions.h"
#include "supervisor/probes/op/extreme_integers.h"
#include "supervisor/verdict/device_refusals.h"
#include "supervisor/verdict/diagnose.h"

namespace memprobe {
namespace {

/// The finding has no message yet.
Finding finding_on(const BufferDamage& damage, FindingKind kind, BufferRole role) {
  Buffer buffer{.name = damage.name, .size_bytes = damage.size_bytes, .role = role};
  if (damage.elements != 0) buffer.offset_bytes = damage.offset_bytes;
  return {.kind = kind, .buffer = buffer, .step = damage.step};
}

Finding overrun(const BufferDamage& damage, BufferRole role) {
  Finding finding = finding_on(damage, FindingKind::out_of_bounds_write, role);
  finding.message = fmt::format("wrote {}; a guard band showed it afterwards", position_in(*finding.buffer));
  if (damage.offset_bytes == -static_cast<std::int64_t>(kBandBytes))
    finding.message +=
        ". That is where its storage starts, so the kernel overlooks the storage offset that the band "
        "gives it, as it would that of a slice such as x[1:]";
  return finding;
}

Finding modified_input(const BufferDamage& damage) {
  Finding finding = finding_on(damage, FindingKind::input_modified, BufferRole::input);
  const std::string name = buffer_name(*finding.buffer);
  finding.message = damage.elements == 0 ? "the shape or storage of " + name
                                         : fmt::format("{} of {}, from byte {} on,",
                                                       counted(damage.elements, "element"), name, damage.offset_bytes);
  finding.message += " changed, though the schema does not mark it as written";
  return finding;
}

Finding unset_output(const BufferDamage& damage) {
  Finding finding = finding_on(damage, FindingKind::uninitialized, BufferRole::output);
  const std::string name = buffer_name(*finding.buffer);
  const bool one = damage.elements == 1;
  const std::string how = damage.never_written
                              ? fmt::format("{} never written", one ? "was" : "were")
                              : fmt::format("{} on memory that was never written", one ? "depends" : "depend");
  finding.message = damage.elements == 0
                        ? fmt::format("the shape of {} depends on memory that was never written", name)
                        : fmt::format("{} of the {} of {} {}, from byte {} on", damage.elements,
                                      counted(damage.total_elements, "element"), name, how, damage.offset_bytes);
  return finding;
}

Finding read_of_padding(const BufferDamage& damage) {
  constexpr const char* kHow = "the output changes with the bytes that lie there";
  if (damage.name.empty())
    return {.kind = FindingKind::out_of_bounds_read, .message = fmt::format("read past the end of a tensor; {}", kHow)};
  Finding finding = finding_on(damage, FindingKind::out_of_bounds_read, BufferRole::other);
  finding.message = fmt::format("read past the end of {}; {}", describe_buffer(*finding.buffer), kHow);
  return finding;
}

void add_notes(const OperatorRequest& asked, const OperatorEvidence& seen, Words& notes) {
  if (seen.canary_blocks != 0) {
    notes.push_back(fmt::format("{} had canaries only, as the guard pages ran out: a read outside them goes unseen",
                                counted(seen.canary_blocks, "block")));
  }
  if (seen.reused_slots != 0) {
    notes.push_back(
        fmt::format("{} freed blocks were reused within the call: a late use of them goes unseen", seen.reused_slots));
  }
  if (seen.nondeterministic)
    notes.emplace_back(
        "the output differs between identical runs, so only elements that were never written could be found");
  if (seen.overlap) {
    notes.push_back(fmt::format(
        "{} is written and overlaps the input {}, so the result may be wrong unless the operator works element by "
        "element; its values were not checked for that",
        seen.overlap->output, seen.overlap->input));
  }
  if (!seen.outputs_without_bands.empty())
    notes.emplace_back(
        "the kernel does not make its output with at::empty, so that had no guard bands and no fill; its out= form "
        "has");
  if (seen.has_ties && seen.not_compared_with_cpu.empty())
    notes.emplace_back("its input has equal elements, so its indices were not compared with the CPU's");
  if (!seen.not_compared_with_cpu.empty())
    notes.push_back("its values were not checked, since " + abbreviate(seen.not_compared_with_cpu, 300));
  if (seen.opaque_output)
    notes.emplace_back("an output's bytes cannot be reached, so it was not checked for unset memory");
  if (!seen.without_gradient.empty())
    notes.push_back("the operator has no derivative for " + join(seen.without_gradient, ", "));
  if (!asked.may_be_unset.empty())
    notes.emplace_back("this operator may leave output unset by design, so that output was not checked");
}

/// A custom operator may be meant to do that.
void judge_results_on_host(const Call& call, Result& result) {
  constexpr const char* kWhat = "its results are on the CPU, though its input is on the device";
  bool names_the_cpu = std::ranges::any_of(call.values, [](const Value& value) { return value.text == "cpu"; });
  for (const Value& value : call.values)
    for_each_tensor(value, [&](const TensorSpec& spec) { names_the_cpu = names_the_cpu || spec.on_cpu; });
  if (names_the_cpu) return;
  if (!call.schema.name.starts_with("aten::")) return void(result.notes.emplace_back(kWhat));
  result.findings.push_back({.kind = FindingKind::wrong_result, .message = kWhat, .wrong_values = "device"});
}

}  // namespace

void judge_operator(const Work& work, const Observation& seen, Result& result) {
  const auto& asked = std::get<OperatorRequest>(work);
  show_extreme_integers(asked.program, result);
  result.detector_summary = seen.detector.summary;
  result.detectors = seen.detector.checks;
  result.detectors.emplace_back("process-watch");
  if (asked.topk || asked.roi_align) result.detectors.emplace_back("reference");
  if (asked.plain) result.detectors.emplace_back("plain-call");
  const auto* evidence = std::get_if<OperatorEvidence>(&seen.evidence);
  if (evidence == nullptr) return;

  result.status = Status::pass;
  result.returned = evidence->returned;
  if (asked.on_cpu && !evidence->thrown && evidence->not_compared_with_cpu.empty())
    result.detectors.emplace_back("cpu-call");
  name_fallbacks(evidence->cpu_fallbacks, result);
  if (!evidence->without_gradient.empty()) result.params["without_gradient"] = evidence->without_gradient;
  result.metrics = {{"call_seconds", evidence->call_seconds},
                    {"guarded_blocks", evidence->guarded_blocks},
                    {"canary_only_blocks", evidence->canary_blocks}};
  add_notes(asked, *evidence, result.notes);
  if (seen.detector.failed_squeeze != Squeeze::none) {
    result.notes.push_back(fmt::format(
        "it counts on the alignment of {}, so a read between the end of one and the next aligned address goes unseen",
        seen.detector.failed_squeeze == Squeeze::plain_blocks ? "malloc's blocks"
                                                              : "the blocks that it allocates aligned"));
  }
  if (evidence->device_error)
    result.findings.push_back({.kind = FindingKind::device_error, .message = *evidence->device_error});
  if (evidence->padding_read) result.findings.push_back(read_of_padding(*evidence->padding_read));
  for (const BufferDamage& damage : evidence->overrun_inputs)
    result.findings.push_back(overrun(damage, BufferRole::input));
  for (const BufferDamage& damage : evidence->overrun_outputs)
    result.findings.push_back(overrun(damage, BufferRole::output));
  for (const BufferDamage& damage : evidence->modified_inputs) {
    if (!is_written_by_design(asked.program.calls, damage.name)) result.findings.push_back(modified_input(damage));
  }
  // A kernel that mistakes the layout reads or leaves the gaps, which is the same fault as its wrong result.
  for (const BufferDamage& damage : evidence->unset_outputs) {
    if (!asked.plain || !evidence->mismatch) result.findings.push_back(unset_output(damage));
  }
  if (evidence->fill_decides_throw) {
    result.findings.push_back({.kind = FindingKind::uninitialized,
                               .message = "whether it throws depends on memory that was never written: " +
                                          evidence->thrown.value_or(Thrown{}).message});
  }
  if (const auto& mismatch = evidence->mismatch) {
    result.findings.push_back({.kind = FindingKind::wrong_result,
                               .message = mismatch->what,
                               .buffer = Buffer{mismatch->buffer},
                               .wrong_values = mismatch->values});
  }
  if (evidence->results_are_on_host && asked.on_cpu) judge_results_on_host(asked.program.calls.back(), result);
  if (evidence->cpu_takes_it) {
    result.obstacle = Obstacle::not_on_device;
    result.reason = "the back end refuses a call that the CPU takes: " + evidence->thrown.value_or(Thrown{}).message;
  } else if (evidence->thrown) {
    result.status = Status::rejected;
    result.reason = evidence->thrown->message;
  } else if (!evidence->not_compared.empty()) {
    result.status = Status::rejected;
    result.reason = "there is nothing to compare it with: " + evidence->not_compared;
  }
}

}  // namespace memprobe
