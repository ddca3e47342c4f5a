#pragma once

#include <memory>

#include "supervisor/probes/hunt/hunt_clock.h"
#include "supervisor/probes/hunt/operator_under_test.h"

namespace memprobe {

struct SearchBudget {
  std::uint64_t cases = 0;  ///< without the runs that confirm and shrink a finding
  std::optional<double> seconds;
  Clock::time_point end_of_hunt = Clock::time_point::max();
};

/// The hunt of one operator. It ends in a `fail` for each class and cause, else in one result with `label`. The
/// settings must outlive it.
std::unique_ptr<Search> search_operator(OperatorUnderTest tested, CaseLabel label, SearchBudget budget,
                                        const Settings& settings);

}  // namespace memprobe
