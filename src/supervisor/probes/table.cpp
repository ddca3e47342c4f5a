#include "supervisor/probes/table.h"

#include <memory>

#include "supervisor/probes/align/align.h"
#include "supervisor/probes/fit/fit.h"
#include "supervisor/probes/hunt/hunt.h"
#include "supervisor/probes/leak/leak.h"
#include "supervisor/probes/leak/leak_judge.h"
#include "supervisor/probes/op/op.h"
#include "supervisor/probes/op/operator_judge.h"
#include "supervisor/probes/pin/pin.h"
#include "supervisor/probes/roialign/roialign.h"
#include "supervisor/probes/run/run.h"
#include "supervisor/probes/selftest/selftest.h"
#include "supervisor/probes/topk/topk.h"

namespace memprobe {
namespace {

template <typename Options>
Probe row(const char* name, Subcommand (*command)(Options&),
          std::vector<Case> (*plan)(const Options&, const Catalog&, const Settings&), EvidenceJudge judge,
          ProbeTraits traits = {}) {
  const auto use = [=] {
    const auto options = std::make_shared<Options>();
    ProbeUse made{command(*options),
                  [=](const Catalog& catalog, const Settings& settings) { return plan(*options, catalog, settings); }};
    made.command.name = name;
    return made;
  };
  return {name, use, judge, traits};
}

}  // namespace

const std::vector<Probe>& probes() {
  constexpr ProbeTraits kOnOperators{.calls_operators = true, .sweeps = true};
  static const std::vector<Probe> table{
      row("align", align_command, plan_align, judge_align, {.checks_malloc = true}),
      row("leak", leak_command, plan_leak, judge_leak, kOnOperators),
      row("topk", topk_command, plan_topk, judge_operator, kOnOperators),
      row("roialign", roialign_command, plan_roialign, judge_operator, kOnOperators),
      row("pin", pin_command, plan_pin, judge_pin),
      row("op", op_command, plan_op, judge_operator, kOnOperators),
      row("run", run_command, plan_run, judge_run, {.runs_program = true}),
      row("fit", fit_command, plan_fit, judge_fit, {.runs_program = true, .simulates = true}),
      row("hunt", hunt_command, plan_hunt, judge_operator, {.calls_operators = true, .searches = true}),
      row("selftest", selftest_command, plan_selftest, judge_selftest,
          {.calls_operators = true, .plants_faults = true}),
  };
  return table;
}

std::string probe_names(bool ProbeTraits::*trait, bool value) {
  Words names;
  for (const Probe& probe : probes()) {
    if (probe.traits.*trait == value) names.push_back(probe.name);
  }
  return join({names.begin(), names.end() - 1}, ", ") + " and " + names.back();
}

}  // namespace memprobe
