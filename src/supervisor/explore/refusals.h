#pragma once

#include <string>

#include "common/base/random.h"
#include "memprobe/call.h"

namespace memprobe {

/// The call with a change that its refusal hints at: a dtype, rank, size, layout or string that the message names,
/// given to an argument that it names. Most such changes are wrong, and trying them is cheap.
Call after_refusal(Call call, const std::string& message, Random& random);

}  // namespace memprobe
