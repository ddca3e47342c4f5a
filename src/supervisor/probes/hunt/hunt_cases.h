#pragma once

#include "supervisor/probes/hunt/operator_under_test.h"

namespace memprobe {

/// The case of `op` that makes such a call. Its smaller cases stay within its class, so a given call has none: a
/// smaller one would no longer be the user's. The operator and the settings must outlive it.
Case case_for(const HuntCall& hunt_call, const OperatorUnderTest& tested, const Settings& settings);

}  // namespace memprobe
