#pragma once

// Finds the changes that would lower a figure at some cost, and by about how much.

#include "memprobe/report.h"
#include "supervisor/verdict/holders/savings.h"
#include "supervisor/verdict/layers/modules.h"

namespace memprobe {

struct TradeoffEvidence {
  const PeakEvidence& moments;  ///< whose stacks have their source
  const std::vector<PeakSiteRecord>& parts;
  const KnownModels& models;
  const HoldingHistory& holdings;
  bool is_on_gpu = false;
};

/// Those that lower the live peak by 5% or more, the largest first.
std::vector<Tradeoff> tradeoffs_in(const TradeoffEvidence& evidence);

/// For batches that wait between a DataLoader's workers and the job.
std::optional<Tradeoff> prefetch_tradeoff(const Result& result, std::uint32_t prefetch_factor);

/// For what malloc, or a GPU's caching allocator, has kept.
std::optional<Tradeoff> allocator_tradeoff(const Peak& peak);

}  // namespace memprobe
