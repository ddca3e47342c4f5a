#pragma once

#include "supervisor/verdict/case.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// What kept the run from showing how the case behaves, if anything did.
std::optional<Trouble> obstacle_in(const Observation& seen);

/// Whether a case that met the obstacle is a `skip` or an `error`. Nothing else decides that.
Status status_for(Obstacle obstacle, Origin origin, const Settings& settings);

}  // namespace memprobe
