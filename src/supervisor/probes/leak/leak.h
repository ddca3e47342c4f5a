#pragma once

#include "supervisor/probes/op/op.h"
#include "supervisor/probes/subcommand.h"
#include "supervisor/verdict/case.h"

namespace memprobe {

struct LeakOptions {
  std::vector<Shape> shapes;
  std::optional<std::int64_t> nnz;
  std::vector<Dtype> dtypes;
  std::vector<Layout> layouts;
  std::optional<std::int64_t> alpha;
  bool uncoalesced = false;
  bool in_place = false;
  std::optional<std::uint64_t> iterations;
  std::optional<std::uint64_t> tolerance_bytes;
  Steps steps;

  bool operator==(const LeakOptions&) const = default;
};

Subcommand leak_command(LeakOptions& leak);

/// Dense + sparse addition, or the user's own calls.
std::vector<Case> plan_leak(const LeakOptions& options, const Catalog& catalog, const Settings& settings);

}  // namespace memprobe
