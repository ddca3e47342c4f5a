#pragma once

// A process's memory as a string of bytes, which starts with where reading it starts.

#include <cstring>
#include <string>

#include "supervisor/program/looks/look.h"

namespace memprobe::fuzz {

inline constexpr heap::Address kImageStart = 0x10000000;

struct ImageHeader {
  PythonPlace python;
  heap::Address block_tables = 0;
};

/// Its last page is filled with zeros.
class ByteImage : public heap::MemoryImage {
 public:
  explicit ByteImage(std::string content) : bytes(std::move(content)) {
    constexpr std::size_t kPage = heap::CachedMemory::kPageBytes;
    bytes.resize((bytes.size() / kPage + 1) * kPage);
  }

  [[nodiscard]] bool read(heap::Address address, std::span<std::byte> into) const override {
    const heap::Address offset = address - kImageStart;
    if (offset > bytes.size() || into.size() > bytes.size() - offset) return false;
    std::memcpy(into.data(), bytes.data() + offset, into.size());
    return true;
  }

  /// About all blocks, as at a peak.
  [[nodiscard]] LookRequest request() const {
    ImageHeader header;
    std::memcpy(&header, bytes.data(), sizeof header);
    return {.python = header.python,
            .block_tables = header.block_tables,
            .is_wanted = [](const LiveBlock&) { return true; },
            .is_of_a_moment = true,
            .wants_roles = true,
            .least_variable_bytes = 1};
  }

  [[nodiscard]] LookResult look() const {
    return look_at(*this, request(), {[](const LookRelease&) {}, [](std::size_t) { return true; }});
  }

  std::string bytes;
};

}  // namespace memprobe::fuzz
