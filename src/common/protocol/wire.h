#pragma once

// The bytes that cross between supervisor and worker. They are MessagePack, which unlike JSON carries NaN and file
// names that are not UTF-8. Both ends come from one build, so the encoding has no version.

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
