#pragma once

// What a process asks the supervisor for the pytest plugin. The answer is a text and a zero byte.

#include <cstdint>

#include "memprobe/program.h"

namespace memprobe {

/// The first three are answered with findings, and `kFindingEnd` after each.
enum class TestQuestion : std::uint8_t {
  faults,   ///< all that the test has met
  rise,     ///< of its call above the start
  kept,     ///< of what it made
  size,     ///< the answer is the bytes that a marker's text stands for, or why it is no size
  summary,  ///< of all tests
};

inline constexpr char kFindingEnd = '\f';
inline constexpr std::int64_t kNoTestLimit = -1;

/// Its TestSiteRecords follow.
struct TestRecord {
  TestQuestion question = TestQuestion::faults;
  std::uint32_t sites = 0;  ///< none unless the bytes are above the limit
  std::int64_t bytes = 0;
  std::int64_t limit_bytes = kNoTestLimit;
  FixedText<1024> text{};  ///< the test's id, or the size
};

struct TestSiteRecord {
  std::uint32_t site = 0;
  std::int64_t bytes = 0;
};

}  // namespace memprobe
