#pragma once

#include "supervisor/probes/roialign/roi_case.h"
#include "supervisor/probes/subcommand.h"
#include "supervisor/verdict/case.h"

namespace memprobe {

struct RoiAlignOptions {
  std::vector<Shape> shapes;
  std::optional<std::int64_t> rois;
  std::vector<Box> boxes;
  std::optional<Shape> output_size;
  std::vector<Dtype> dtypes;
  std::vector<Layout> layouts;
  std::vector<Layout> box_layouts;
  std::optional<double> spatial_scale;
  std::optional<std::int64_t> sampling_ratio;
  bool aligned = false;
  bool backward = false;

  bool operator==(const RoiAlignOptions&) const = default;
};

Subcommand roialign_command(RoiAlignOptions& roi);

std::vector<Case> plan_roialign(const RoiAlignOptions& options, const Catalog& catalog, const Settings& settings);

}  // namespace memprobe
