#pragma once

#include "supervisor/probes/subcommand.h"
#include "supervisor/verdict/case.h"

namespace memprobe {

enum class TopkValues { random, equal, ascending, descending, nan, inf };

const Words& topk_values_names();

struct TopkOptions {
  std::vector<Shape> shapes;
  std::vector<std::int64_t> ks;
  std::optional<std::int64_t> dim;
  std::vector<Dtype> dtypes;
  std::vector<Layout> layouts;
  std::vector<TopkValues> values;
  bool smallest = false;
  bool unsorted = false;

  bool operator==(const TopkOptions&) const = default;
};

Subcommand topk_command(TopkOptions& topk);

std::vector<Case> plan_topk(const TopkOptions& options, const Catalog& catalog, const Settings& settings);

}  // namespace memprobe
