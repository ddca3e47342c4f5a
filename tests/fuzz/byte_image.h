#pragma once

// A process's memory as a string of bytes, which starts with where reading it starts.

#include <array>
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
    regions_ = {{{{kImageStart, bytes.size()}, heap::Backing::anonymous, true}, {{2 * kImageStart, kImageStart}}}};
  }

  [[nodiscard]] bool read(heap::Address address, std::span<std::byte> into) const override {
    const heap::Address offset = address - kImageStart;
    if (offset > bytes.size() || into.size() > bytes.size() - offset) return false;
    std::memcpy(into.data(), bytes.data() + offset, into.size());
    return true;
  }

  /// The second is for the data of tensors, which is never read.
  [[nodiscard]] std::span<const heap::Region> regions() const override { return regions_; }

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

  [[nodiscard]] LookResult whole_look() const {
    return look_at(*this, {.python = request().python, .whole = WholeLook()},
                   {nullptr, [](std::size_t) { return true; }});
  }

  std::string bytes;

 private:
  std::array<heap::Region, 2> regions_;
};

}  // namespace memprobe::fuzz
