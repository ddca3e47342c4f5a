#pragma once

#include "supervisor/probes/fit/cards.h"
#include "supervisor/probes/subcommand.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

struct FitOptions {
  Words command;
  std::vector<NamedCard> cards;
  bool lists_cards = false;
  int gpus = 1;
  std::int64_t steps = 0;
  Words writable;
  bool has_network = false;
};

Subcommand fit_command(FitOptions& options);

/// One case for each card.
std::vector<Case> plan_fit(const FitOptions& options, const Catalog& catalog, const Settings& settings);

/// Passes only if the job has run on less than the card's memory, and needed nothing that the stand-in lacks.
void judge_fit(const Work& work, const Observation& observation, Result& result);

}  // namespace memprobe
