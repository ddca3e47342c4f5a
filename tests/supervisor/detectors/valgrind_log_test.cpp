#include "supervisor/detectors/valgrind/valgrind_log.h"

#include <gtest/gtest.h>

#include "supervisor/verdict/diagnose.h"

namespace memprobe {
namespace {

std::string xml_stack(const std::string& object) {
  return "<stack><frame><ip>0x4010</ip><obj>" + object + "</obj></frame></stack>";
}

std::string xml_error(const std::string& kind, const std::string& place, const std::string& object = "/opt/libops.so") {
  return "<error><kind>" + kind + "</kind><what>an error</what>" + xml_stack(object) + "<auxwhat>" + place +
         "</auxwhat>" + xml_stack("/opt/libops.so") + "</error>\n";
}

std::string message_of(const std::string& log) {
  return diagnose(Fault{parse_valgrind_log(log).faults.at(0)}, {}).message;
}

TEST(ValgrindLog, ABranchInLibTorchOnItsCallersStackIsNoFault) {
  const auto faults = [](const std::string& user, const std::string& origin) {
    const auto stack = [](const std::string& object) {
      return "<stack><frame><ip>0x1</ip><obj>/lib/" + object + "</obj></frame></stack>";
    };
    return parse_valgrind_log("<error><kind>UninitCondition</kind>" + stack(user) +
                              "<auxwhat>Uninitialised value was created by a " + origin + " allocation</auxwhat>" +
                              stack("mine.so") + "</error>")
        .faults.size();
  };
  EXPECT_EQ(faults("libtorch_cpu.so", "stack"), 0U);
  EXPECT_EQ(faults("libtorch_cpu.so", "heap"), 1U);
  EXPECT_EQ(faults("mine.so", "stack"), 1U);
}

TEST(ValgrindLog, GivesTheGuardHeapsWording) {
  EXPECT_EQ(message_of(xml_error("InvalidRead", "Address 0x5404 is 4 bytes after a block of size 1,024 alloc'd")),
            "read 4 bytes past the end of a scratch buffer (1024 bytes)");
  EXPECT_EQ(message_of(xml_error("InvalidWrite", "Address 0x4ffc is 4 bytes before a block of size 8 alloc'd")),
            "wrote 4 bytes before the start of a scratch buffer (8 bytes)");
  EXPECT_EQ(message_of(xml_error("InvalidFree", "Address 0x5000 is 0 bytes inside a block of size 8 free'd")),
            "freed a scratch buffer (8 bytes) a second time");
  EXPECT_EQ(message_of(xml_error("InvalidRead", "Address 0x5000 is not stack'd, malloc'd or (recently) free'd")),
            "read address 0x5000, which is in no block");
}

TEST(ValgrindLog, TheWorkersOwnReadIsTheProofAndNoFault) {
  const std::string place = "Address 0x5008 is 0 bytes after a block of size 8 alloc'd";
  const ValgrindLog log = parse_valgrind_log(xml_error("InvalidRead", place, "/opt/memprobe-worker"));
  EXPECT_TRUE(log.saw_proof);
  EXPECT_TRUE(log.faults.empty());
  EXPECT_FALSE(parse_valgrind_log(xml_error("InvalidRead", place)).saw_proof);
}

TEST(ValgrindLog, WhatGlibcAllowsIsNoFaultButAWrongSizedDeleteIs) {
  const std::string place = "Address 0x5000 is 0 bytes inside a block of size 24 alloc'd";
  for (const char* kind : {"ReallocSizeZero", "InvalidSize", "InvalidSizeAndAlignment", "FishyValue"}) {
    const ValgrindLog log = parse_valgrind_log(xml_error(kind, place));
    EXPECT_TRUE(log.faults.empty() && log.unexplained.empty()) << kind;
  }
  for (const char* kind : {"MismatchedAllocateDeallocateSize", "MismatchedAllocateDeallocateAlignment"})
    EXPECT_TRUE(message_of(xml_error(kind, place)).starts_with("freed a scratch buffer (24 bytes) as one of another"));
}

TEST(ValgrindLog, AnUnknownOrCutErrorIsNotSilence) {
  EXPECT_EQ(parse_valgrind_log(xml_error("SomethingNew", "")).unexplained, "an error");
  EXPECT_NE(parse_valgrind_log(xml_error("InvalidRead", "").substr(0, 60)).unexplained, "");
}

}  // namespace
}  // namespace memprobe
