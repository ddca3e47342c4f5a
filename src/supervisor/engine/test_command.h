#pragma once

#include "common/base/text.h"
#include "memprobe/finding.h"

namespace memprobe {

/// The user's command with the place's first test instead of whatever selected tests. One that only starts pytest
/// somewhere, such as `make test`, becomes a plain `pytest`.
Words command_for_test(const Words& command, const ProgramPlace& place);

}  // namespace memprobe
