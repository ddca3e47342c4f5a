#pragma once

// The bytes that cross between supervisor and worker. Both ends come from one build, so values go as they lie in
// memory, with no version. A tree of JSON values in between took a fifth of a sweep's time.

#include <string>
#include <string_view>

#include "memprobe/evidence.h"
#include "memprobe/request.h"

namespace memprobe {

std::string encode(const WorkerSetup& setup);
std::string encode(const Request& request);
std::string encode(const Message& message);

/// These throw CannotCheck when the bytes are damaged.
WorkerSetup decode_setup(std::string_view bytes);
Request decode_request(std::string_view bytes);
Message decode_message(std::string_view bytes);

}  // namespace memprobe
