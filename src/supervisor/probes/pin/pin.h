#pragma once

#include "supervisor/probes/subcommand.h"
#include "supervisor/verdict/case.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

struct PinOptions {
  std::vector<std::int64_t> sizes;
  std::vector<BatchNode> batches;
  Words sources;  ///< functions that make a batch
  std::string function;
};

Subcommand pin_command(PinOptions& pin);

std::vector<Case> plan_pin(const PinOptions& options, const Catalog& catalog, const Settings& settings);
Case batch_case(const BatchNode& batch, const std::string& function);

void judge_pin(const Work& work, const Observation& observation, Result& result);
/// Fails unless every object kept its type, items, order and attributes, and every tensor was pinned.
void judge_batch(const BatchEvidence& seen, Result& result);

}  // namespace memprobe
