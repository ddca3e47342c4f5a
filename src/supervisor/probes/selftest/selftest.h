#pragma once

#include "supervisor/probes/subcommand.h"
#include "supervisor/verdict/case.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

struct SelftestOptions {
  bool quick = false;
};

Subcommand selftest_command(SelftestOptions& options);

/// Planted faults that must be found, each followed by a clean twin that must pass.
std::vector<Case> plan_selftest(const SelftestOptions& options, const Catalog& catalog, const Settings& settings);

/// Each case gets the judge of the probe whose detector it proves.
void judge_selftest(const Work& work, const Observation& observation, Result& result);

}  // namespace memprobe
