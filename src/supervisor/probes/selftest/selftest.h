#pragma once

#include "supervisor/verdict/case.h"

namespace memprobe {

/// Where the planted faults that are not operators are installed.
struct PlantedFiles {
  std::string misaligning_malloc;
  std::string aligning_malloc;
  std::string pin_functions;
};

/// Planted faults that must be found, each followed by a clean twin that must pass.
/// `quick` leaves out those that need Python or a timeout.
std::vector<Case> plan_selftest(const PlantedFiles& files, bool quick, const Catalog& catalog,
                                const Settings& settings);

}  // namespace memprobe
