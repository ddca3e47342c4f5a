#pragma once

#include "supervisor/verdict/case.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// A probe's own part of a verdict: it turns the evidence, if any arrived, into a status, metrics and findings.
using EvidenceJudge = void (*)(const Work& asked, const Observation& seen, Result& result);

/// A result that has the case's description and no verdict yet.
Result describe(const Case& planned);

/// The result of a case that did not run.
Result not_run(const Case& planned, const Trouble& why, const Settings& settings);

/// Gives the verdict on what was seen, with `--ignore` applied.
Result judge(const Case& planned, const Observation& seen, EvidenceJudge judge_evidence, const Settings& settings);

/// Turns the expected outcome into a `pass` and any other into a `fail`. What could not be checked stays as it is.
void apply_expectation(const Expectation& expected, Result& result);

}  // namespace memprobe
