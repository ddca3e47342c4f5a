#include "supervisor/cli/planning.h"

#include "common/base/errors.h"
#include "common/base/files.h"
#include "common/tensor/npy.h"
#include "supervisor/probes/selftest/selftest.h"
#include "supervisor/process/installation.h"

namespace memprobe {
namespace {

TensorSpec read_npy(const std::string& path) {
  try {
    return parse_npy(absolute_path(path), map_file(path).text());
  } catch (const CannotCheck& error) {
    throw UsageError(error.what());
  }
}

}  // namespace

Planner planner_for(const Invocation& invocation) {
  return [&invocation](const Catalog& catalog, const Settings& settings) -> std::vector<Case> {
    const std::string& name = invocation.subcommand;
    if (name == "align") return plan_align(invocation.align, settings);
    if (name == "leak") return plan_leak(invocation.leak, catalog, read_npy, settings);
    if (name == "topk") return plan_topk(invocation.topk, catalog, settings);
    if (name == "roialign") return plan_roialign(invocation.roialign, catalog, settings);
    if (name == "pin") return plan_pin(invocation.pin, settings);
    if (name == "op") return {plan_op(invocation.steps, catalog, read_npy, settings)};
    const PlantedFiles files{helper_path("libmemprobe-malloc-8.so"), helper_path("libmemprobe-malloc-16.so"),
                             shared_path("planted/planted_pin.py")};
    return plan_selftest(files, invocation.quick_selftest, catalog, settings);
  };
}

}  // namespace memprobe
