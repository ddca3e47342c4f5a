#include "supervisor/program/counts/counts_message.h"

#include <gtest/gtest.h>

#include "common/base/files.h"

namespace memprobe {
namespace {

TEST(CountsMessage, OneIsReadWholeOrNotAtAll) {
  const std::string message = read_file(MEMPROBE_FUZZ_CORPUS "/counts/sites-and-peak").value_or("");
  const CountsBatch batch = read_counts(message).value_or(CountsBatch());
  ASSERT_FALSE(batch.parts.empty());
  EXPECT_TRUE(std::holds_alternative<SitePart>(batch.parts.front()));
  EXPECT_TRUE(std::holds_alternative<PeakPart>(batch.parts.back()));
  for (std::size_t size = 0; size < message.size(); ++size) EXPECT_FALSE(read_counts(message.substr(0, size))) << size;
  EXPECT_FALSE(read_counts(message + '\0'));
}

}  // namespace
}  // namespace memprobe
