#pragma once

// What lies beyond a peak's live bytes, in words.

#include "common/base/text.h"
#include "memprobe/report.h"

namespace memprobe {

/// What all processes took together, which is what a container limits. Nothing for a job of one process.
Words describe_job(const Result& result);
/// Of a result of `fit`; else nothing.
std::string describe_card_memory(const Result& result);

/// The way to the resident size, or on a GPU to what was reserved.
Words describe_beyond_live(const Peak& peak);
Words describe_beyond_holders(const Heap& heap);

}  // namespace memprobe
