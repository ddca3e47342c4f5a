#pragma once

#include "supervisor/probes/subcommand.h"
#include "supervisor/verdict/case.h"

namespace memprobe {

struct HuntOptions {
  Words patterns;
  std::optional<std::uint64_t> cases;
  std::optional<double> minutes;
  std::uint64_t shard = 0;  ///< below `shards`
  std::uint64_t shards = 1;
  std::vector<Planner> given;  ///< the lines of `--from`
};

Subcommand hunt_command(HuntOptions& options);

/// One case for each operator: a search, or the reason why there is none.
std::vector<Case> plan_hunt(const HuntOptions& options, const Catalog& catalog, const Settings& settings);

}  // namespace memprobe
