#pragma once

// The bytes that cross between supervisor and worker.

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
