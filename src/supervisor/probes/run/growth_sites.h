#pragma once

// Gathers the sites of growing or cached memory into the few that a person should look at.

#include <string>
#include <vector>

#include "supervisor/verdict/observation.h"

namespace memprobe {

enum class Held { blocks, tensors, device_tensors, graph, arrays, python_objects, mappings, pool };

struct GrowthSite {
  Held held = Held::blocks;
  SiteShare site;                ///< the largest of those that it stands for
  double share = 0;              ///< of all the bytes
  double tensor_share = 0;       ///< the part of that in tensors
  bool line_fills_pool = false;  ///< else the Python stack of a pool is where it was made
  std::optional<Holder> holder;
};

/// One for each cause that has over 5% of the bytes, or else the largest, which comes first. A cause is one holder or,
/// where none is known, a kept graph with its tensors, what else one of the user's lines keeps, or the blocks of one
/// function of an extension.
std::vector<GrowthSite> growth_sites_among(const std::vector<SiteShare>& sites);

/// "tensors", "oneDNN's blocks".
std::string describe_growth_site(const GrowthSite& group);

/// What to change, where the holder or a known pattern tells; else nothing.
std::string advice_for(const GrowthSite& group);

/// Whether it is of tensors, arrays or Python objects, whose holder a walk can find.
bool is_walkable(Held held);

/// For `--ignore`.
std::string buffer_name(const GrowthSite& group);

}  // namespace memprobe
