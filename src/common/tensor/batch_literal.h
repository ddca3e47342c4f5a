#pragma once

#include <string>
#include <string_view>

#include "memprobe/call.h"

namespace memprobe {

/// `namedtuple(f32:2x3,dict(ids=i64:4,name=str),list(f32:1))`. Unnamed fields are called `field0`, `field1`...
/// Throws UsageError.
BatchNode parse_batch(std::string_view text);
std::string format_batch(const BatchNode& batch);

}  // namespace memprobe
