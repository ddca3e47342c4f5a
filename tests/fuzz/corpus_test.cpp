#include <gtest/gtest.h>

#include <filesystem>

#include "common/base/files.h"
#include "targets.h"

namespace memprobe::fuzz {
namespace {

TEST(FuzzCorpus, EveryParserHasSeedsAndSurvivesThemAndWhatFuzzingHasFound) {
  for (const auto& [name, target] : targets()) {
    int inputs = 0;
    for (const auto& file : std::filesystem::directory_iterator(std::filesystem::path(MEMPROBE_FUZZ_CORPUS) / name)) {
      const std::string bytes = read_file(file.path()).value();
      const auto& check = target;
      EXPECT_NO_THROW(check(bytes)) << file.path();
      ++inputs;
    }
    EXPECT_GT(inputs, 0) << name;
  }
}

}  // namespace
}  // namespace memprobe::fuzz
