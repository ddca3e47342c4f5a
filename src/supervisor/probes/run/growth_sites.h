#pragma once

// Gathers the sites of growing or cached memory into the few that a person should look at.

#include <string>
#include <vector>

#include "supervisor/verdict/observation.h"

namespace memprobe {

enum class Held { blocks, tensors, device_tensors, graph, arrays, python_objects, mappings };

struct GrowthSite {
  Held held = Held::blocks;
  SiteShare site;    ///< the largest of those that it stands for
  double share = 0;  ///< of all the bytes
};

/// Each that has over 5% of the bytes, or else the largest. The one to look at comes first.
std::vector<GrowthSite> growth_sites_among(const std::vector<SiteShare>& sites);

/// "tensors", "oneDNN's blocks".
std::string describe_growth_site(const GrowthSite& group);

/// The likely cause, where a known pattern fits; else nothing.
std::string advice_for(const GrowthSite& group);

/// For `--ignore`.
std::string buffer_name(const GrowthSite& group);

}  // namespace memprobe
