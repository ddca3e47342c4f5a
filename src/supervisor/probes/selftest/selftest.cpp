#include "supervisor/probes/selftest/selftest.h"

#include "common/base/names.h"
#include "common/tensor/batch_literal.h"
#include "supervisor/probes/align/align.h"
#include "supervisor/probes/leak/leak.h"
#include "supervisor/probes/leak/leak_judge.h"
#include "supervisor/probes/op/op.h"
#include "supervisor/probes/op/operator_judge.h"
#include "supervisor/probes/pin/pin.h"
#include "supervisor/probes/run/run.h"
#include "supervisor/process/installation.h"
#include "supervisor/process/process_watch.h"

namespace memprobe {
namespace {

constexpr double kHangSeconds = 0.5;

struct Planted {
  std::string name;
  FindingKind kind;
  std::function<Case(bool planted)> make;
};

Words call_of(const std::string& name, Words arguments, bool planted) {
  arguments.insert(arguments.begin(), "memprobe_selftest::" + name);
  arguments.emplace_back(planted ? "true" : "false");
  return arguments;
}

std::vector<Planted> planted_faults(const Catalog& catalog, const Settings& settings) {
  const auto op = [&](const std::string& name, const Words& arguments) {
    return [=, &settings](bool planted) {
      return plan_op({{call_of(name, arguments, planted)}}, catalog, settings).at(0);
    };
  };
  const auto loop = [&](const std::string& name, const Words& arguments) {
    return [=, &settings](bool planted) {
      return plan_leak({.steps = {call_of(name, arguments, planted)}}, catalog, settings).at(0);
    };
  };
  const auto pin = [&](const std::string& faulty, const std::string& batch) {
    return [=](bool planted) {
      return batch_case(parse_batch(batch),
                        shared_path("planted/planted_pin.py").string() + ":" + (planted ? faulty : "pin_correctly"));
    };
  };
  const auto align = [&](bool planted) {
    return plan_align({.sizes = {2},
                       .alignments = {16},
                       .allocators = {Allocator::malloc},
                       .malloc = helper_path(planted ? "libmemprobe-malloc-8.so" : "libmemprobe-malloc-16.so")},
                      catalog, settings)
        .at(0);
  };
  const auto wrong_topk = [make = op("topk", {"f32:4x16", "3"})](bool planted) {
    Case planned = make(planted);
    if (auto* request = std::get_if<OperatorRequest>(&planned.work)) request->topk = TopkCheck{3, -1, true, true};
    return planned;
  };
  const auto spin = [make = op("spin", {"f32:4"})](bool planted) {
    Case planned = make(planted);
    if (planted) planned.launch.timeout_seconds = kHangSeconds;
    return planned;
  };
  const auto kernel = [&](const std::string& name, SanitizerTool tool) {
    return [=, make = op("cuda_kernel", {"f32:5", name})](bool planted) {
      Case planned = make(planted);
      planned.launch.tool = tool;
      return planned;
    };
  };
  const auto program = [](bool planted) {
    return Case{
        .work = ProgramRequest{.command = {shared_path("planted/planted_program.py"), planted ? "planted" : "clean"},
                               .timeout_seconds = kStartSeconds,
                               .own_script = true}};
  };
  using enum FindingKind;
  const Planted sparse_add{"leak-sparse-add-result", leak, loop("sparse_add", {"f32:8x8", "f32:8x8:sparse:nnz4"})};
  const Planted lost_namedtuple{"pin-namedtuple", structure_changed,
                                pin("forget_to_return", "namedtuple(f32:2x3,list(i64:4,str))")};
  const Planted unpinned_leaf{"unpinned-leaf", not_pinned, pin("skip_dicts", "list(f32:2,dict(ids=i64:4))")};
  const Planted written_input{"write-to-input", input_modified, op("negate", {"f32:8"})};
  const Planted wrong{"wrong-topk", wrong_result, wrong_topk};
  if (settings.on_back_end()) {
    const auto copying = [&](const std::string& fault) { return op("by_copies", {"f32:8", fault}); };
    return {{"write-past-end", out_of_bounds_write, copying("after-output")},
            {"write-before-start", out_of_bounds_write, copying("before-output")},
            {"write-past-input", out_of_bounds_write, copying("after-input")},
            {"write-into-slack", out_of_bounds_write, copying("host")},
            {"half-written-output", uninitialized, copying("unset")},
            {"write-to-input", input_modified, copying("input")},
            {"differs-from-cpu", wrong_result, copying("wrong")},
            wrong,
            {"leak-result", leak, loop("by_copies", {"f32:8", "leak"})},
            lost_namedtuple,
            unpinned_leaf};
  }
  if (settings.gpu) {
    return {{"topk-surplus-blocks", out_of_bounds_read, kernel("surplus_blocks", SanitizerTool::memcheck)},
            {"write-past-end", out_of_bounds_write, kernel("write_past_end", SanitizerTool::memcheck)},
            {"trap", device_error, kernel("trap_on_entry", SanitizerTool::memcheck)},
            {"read-unset", uninitialized, kernel("read_unset", SanitizerTool::initcheck)},
            {"missing-barrier", race, kernel("missing_barrier", SanitizerTool::racecheck)},
            written_input,
            wrong,
            sparse_add,
            lost_namedtuple,
            unpinned_leaf};
  }
  return {
      {"align-small-block", misaligned, align},
      sparse_add,
      {"topk-surplus-blocks", out_of_bounds_read, op("row_max_in_grid", {"f32:5x8"})},
      {"roialign-freed-copy", use_after_free, op("sum_of_copy", {"f32:1x3x4x4:channels_last"})},
      lost_namedtuple,
      {"read-before-start", out_of_bounds_read, op("differences", {"f32:7"})},
      {"write-past-end", out_of_bounds_write, op("fill_ones", {"f32:7"})},
      {"write-into-slack", out_of_bounds_write, op("count_in_scratch", {"f32:3"})},
      {"read-from-slack", out_of_bounds_read, op("read_from_scratch", {"f32:3"})},
      {"double-free", invalid_free, op("free_scratch", {"f32:4"})},
      {"half-written-output", uninitialized, op("copy", {"f32:8"})},
      written_input,
      wrong,
      {"leak-8-bytes", leak, loop("take_eight_bytes", {"f32:4"})},
      unpinned_leaf,
      {"null-pointer", crash, op("read_through_pointer", {"f32:4"})},
      {"endless-loop", hang, spin},
      {"program-reads-past-end", out_of_bounds_read, program},
  };
}

}  // namespace

Subcommand selftest_command(SelftestOptions& options) {
  return {"Prove the detectors on planted faults and their clean twins",
          "Examples:\n  memprobe selftest\n  memprobe selftest --device cuda",
          {{"--quick", "", "Leave out the faults that need Python or a timeout", [&](Text) { options.quick = true; }}}};
}

void judge_selftest(const Work& work, const Observation& observation, Result& result) {
  if (std::holds_alternative<OperatorRequest>(work)) return judge_operator(work, observation, result);
  if (std::holds_alternative<LeakRequest>(work)) return judge_leak(work, observation, result);
  if (std::holds_alternative<AlignRequest>(work)) return judge_align(work, observation, result);
  if (std::holds_alternative<ProgramRequest>(work)) return judge_run(work, observation, result);
  judge_pin(work, observation, result);
}

std::vector<Case> plan_selftest(const SelftestOptions& options, const Catalog& catalog, const Settings& settings) {
  std::vector<Case> cases;
  for (const Planted& fault : planted_faults(catalog, settings)) {
    for (const bool planted : {true, false}) {
      Case planned = fault.make(planted);
      const bool needs_python =
          std::holds_alternative<BatchRequest>(planned.work) || std::holds_alternative<ProgramRequest>(planned.work);
      if (options.quick && (fault.kind == FindingKind::hang || needs_python)) continue;
      planned.label.name = fault.name + (planted ? "/planted" : "/clean");
      planned.label.title = fault.name + (planted ? ", planted" : ", clean twin");
      planned.label.words.clear();
      planned.label.params = {{"fault", fault.name}, {"kind", name_of(fault.kind)}, {"planted", planted}};
      planned.rules.known_valid = true;
      if (settings.on_back_end()) planned.rules.origin = Origin::default_set;  // it may refuse a planted write
      if (planted) planned.rules.expect = Expectation{fault.kind};
      cases.push_back(std::move(planned));
    }
  }
  return cases;
}

}  // namespace memprobe
