// Those of data/h100_logs are real, from compute-sanitizer 2025.3.1, less their longest frames and with other folders.
// The other logs are written for these tests, in the layouts that NVIDIA's manuals give for each CUDA version.

#include "supervisor/detectors/compute_sanitizer/sanitizer_log.h"

#include <gmock/gmock.h>

#include "common/base/files.h"
#include "common/base/text.h"

namespace memprobe {
namespace {

using testing::HasSubstr;

std::string log_of(const Words& lines) {
  return "========= COMPUTE-SANITIZER\n========= " + join(lines, "\n========= ") + "\n";
}

SanitizerLog parse(const Words& lines) {
  return parse_sanitizer_log(log_of(lines), {{0x7f0000000000, {.name = "self", .size_bytes = 1600}}});
}

Words cuda11() {
  return {"Invalid __global__ read of size 4 bytes",
          "    at 0x1a0 in /src/gather.cu:41:void ops::gather<float>(T1 const *, int)",
          "    by thread (3,0,0) in block (1,2,0)",
          "    Address 0x7f0000000640 is out of bounds",
          "    and is 1 bytes after the nearest allocation at 0x7f0000000000 of size 1600 bytes",
          "    Saved host backtrace up to driver entry point at kernel launch time",
          "    Host Frame:ops::launch(at::Tensor const&) [0x21c5d]",
          "               in /lib/libops.so",
          "",
          "ERROR SUMMARY: 1 error"};
}

Words cuda12() {
  return {"Invalid __global__ read of size 4 bytes",
          "    at void ops::gather<float>(const T1 *, int)+0x1a0 in /src/gather.cu:41",
          "    by thread (3,0,0) in block (1,2,0)",
          "    Address 0x7f0000000640 is out of bounds",
          "    and is 1 bytes after the nearest allocation at 0x7f0000000000 of size 1,600 bytes",
          "    Saved host backtrace up to driver entry point at kernel launch time",
          "    Host Frame:ops::launch(at::Tensor const&) [0x21c5d]",
          "               in /lib/libops.so",
          "",
          "ERROR SUMMARY: 1 error"};
}

Words cuda13() {
  return {"Invalid __global__ read of size 4 bytes",
          "    at void ops::<unnamed>::gather<float>(const T1 *, int)+0x1a0 in /src/gather.cu:41",
          "    by thread (3,0,0) in block (1,2,0)",
          "    Access to 0x7f0000000640 is out of bounds",
          "    and is 1 bytes after the nearest allocation at 0x7f0000000000 of size 1,600 bytes",
          "    Saved host backtrace up to driver entry point at kernel launch time",
          "        Host Frame: ops::launch(at::Tensor const&) in launch.cu:9 [0x21c5d] in libops.so",
          "        Host Frame: main [0x11] in memprobe-worker",
          "",
          "Target application returned an error",
          "ERROR SUMMARY: 1 error"};
}

TEST(SanitizerLog, EveryLayoutGivesTheKernelTheThreadAndTheArgument) {
  for (const Words& lines : {cuda11(), cuda12(), cuda13()}) {
    const SanitizerLog log = parse(lines);
    ASSERT_EQ(log.findings.size(), 1U);
    const Finding& finding = log.findings[0];
    EXPECT_EQ(finding.kind, FindingKind::out_of_bounds_read);
    EXPECT_EQ(
        finding.message,
        "Invalid __global__ read of size 4 bytes, the first byte past the end of self (1600 bytes), by thread (3,0,0) "
        "in block (1,2,0)");
    ASSERT_EQ(finding.stack.size(), 2U);
    EXPECT_EQ(finding.stack[0].function, "ops::gather<float>");
    EXPECT_EQ(finding.stack[0].file, "/src/gather.cu");
    EXPECT_EQ(finding.stack[0].line, 41);
    EXPECT_EQ(finding.stack[1].function + " " + finding.stack[1].module, "ops::launch libops.so");
    EXPECT_TRUE(log.has_summary && log.unexplained.empty() && log.proofs.empty());
  }
}

SanitizerLog real_log(const std::string& name) {
  return parse_sanitizer_log(read_file(MEMPROBE_TEST_DATA "/h100_logs/" + name + ".log").value_or(""), {});
}

TEST(SanitizerLog, TheLogsOfARealCardAreUnderstoodInFull) {
  using enum FindingKind;
  const std::map<std::string, std::vector<FindingKind>> expected{{"clean", {}},
                                                                 {"failed_assert", {}},
                                                                 {"program", {out_of_bounds_read}},
                                                                 {"race", {race}},
                                                                 {"surplus_blocks", {out_of_bounds_read}},
                                                                 {"unset", {uninitialized}}};
  for (const auto& [name, kinds] : expected) {
    const SanitizerLog log = real_log(name);
    EXPECT_TRUE(std::ranges::equal(log.findings, kinds, {}, &Finding::kind)) << name;
    EXPECT_THAT(std::tie(log.has_summary, log.unexplained, log.saw_assert),
                testing::FieldsAre(true, "", name == "failed_assert"))
        << name;
  }
  EXPECT_THAT(real_log("clean").proofs, testing::ElementsAre("memprobe_proof_memcheck_000000"));
  EXPECT_THAT(real_log("program").findings.at(0).message, HasSubstr("the first byte past the end of"));
}

TEST(SanitizerLog, OneThatIsCutShortAnywhereNeverLooksClean) {
  for (const Words& lines : {cuda11(), cuda12(), cuda13()}) {
    const std::string whole = log_of(lines);
    for (std::size_t length = 0; length < whole.size(); ++length) {
      const SanitizerLog log = parse_sanitizer_log(whole.substr(0, length), {});
      EXPECT_TRUE(!log.has_summary || !log.findings.empty()) << length;
      EXPECT_TRUE(length < 70 || log.findings.size() == 1) << length;
    }
  }
}

TEST(SanitizerLog, EachKindOfRecordHasItsFinding) {
  const std::vector<std::pair<Words, FindingKind>> records{
      {{"Invalid __shared__ write of size 8 bytes", "    at k()+0x10"}, FindingKind::out_of_bounds_write},
      {{"Invalid __global__ write of size 4 bytes", "    at 0x50 in k()", "    Address 0x7f0000000001 is misaligned"},
       FindingKind::misaligned},
      {{"Uninitialized __global__ memory read of size 4 bytes", "    at k(int *)+0x70", "    Address 0x10"},
       FindingKind::uninitialized},
      {{"Error: Race reported between Write access at k(int *)+0x90 in a.cu:4",
        "    and Read access at k(int *)+0xa0 in a.cu:5 [8 hazards]"},
       FindingKind::race},
      {{"Warning: Potential RAW hazard detected at __shared__ 0x8 in block (0,0,0) :",
        "    Write Thread (3,0,0) at k()+0x90"},
       FindingKind::race},
      {{"Barrier error detected. Divergent thread(s) in warp", "    at k()+0xf0 in a.cu:9"}, FindingKind::race},
      {{"Malloc/Free error encountered : Double free", "    at k()+0x1"}, FindingKind::invalid_free},
      {{"Trace/breakpoint trap", "    at k()+0x20", "    by thread (0,0,0) in block (0,0,0)"},
       FindingKind::device_error}};
  for (const auto& [lines, kind] : records) {
    const SanitizerLog log = parse(lines);
    ASSERT_EQ(log.findings.size(), 1U) << lines[0];
    EXPECT_EQ(log.findings[0].kind, kind) << lines[0];
    EXPECT_EQ(log.findings[0].stack.at(0).function, "k") << lines[0];
  }
}

TEST(SanitizerLog, ThreadsWithOneCauseFoldAndAnotherKernelDoesNot) {
  Words lines;
  for (int thread = 0; thread < 3000; ++thread) {
    lines.insert(lines.end(), {"Invalid __global__ read of size 4 bytes",
                               thread == 7 ? "    at other()+0x8" : "    at k()+0x10", ""});
  }
  const SanitizerLog log = parse(lines);
  ASSERT_EQ(log.findings.size(), 2U);
  EXPECT_THAT(log.findings[0].message, HasSubstr("2998 more reports"));
}

TEST(SanitizerLog, TheProofIsNoFindingButMustAccountForTheSummary) {
  const Words proof{"Invalid __global__ write of size 4 bytes", "    at memprobe_proof_memcheck_000000+0x30", ""};
  const auto with = [&](const std::string& last) { return parse({proof[0], proof[1], proof[2], last}); };
  const SanitizerLog clean = with("ERROR SUMMARY: 1 error");
  EXPECT_TRUE(clean.proofs.size() == 1 && clean.has_summary && clean.findings.empty() && clean.unexplained.empty());
  EXPECT_TRUE(with("RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)").has_summary);
  EXPECT_THAT(with("ERROR SUMMARY: 5 errors").unexplained, HasSubstr("5 errors"));
  EXPECT_THAT(with("Internal Sanitizer Error: a launch was not tracked").unexplained, HasSubstr("not tracked"));
  EXPECT_EQ(parse_sanitizer_log(log_of({"ERROR SUMMARY: 5 errors"}), {}, 5).unexplained, "");
  EXPECT_TRUE(parse({"Error: Device not supported. Please refer to the documentation"}).refused_device);
}

TEST(SanitizerLog, EachToolIsProvenByItsOwnKindOfRecordAlone) {
  const auto records = [](const std::string& kernel) {
    return std::vector<Words>{{"Invalid __global__ write of size 4 bytes", "    at " + kernel + "+0x30"},
                              {"Uninitialized __global__ memory read of size 4 bytes", "    at 0x30 in " + kernel},
                              {"Error: Race reported between Write access at " + kernel + "+0x30",
                               "    and Read access at " + kernel + "+0x40"},
                              {"Barrier error detected. Invalid arguments", "    at __cuda_sm70_warpsync+0x10",
                               "        Device Frame: " + kernel}};
  };
  for (std::size_t tool = 0; tool < kSanitizerToolNames.size(); ++tool) {
    const std::string kernel = proof_kernel_name(static_cast<SanitizerTool>(tool), 7).data();
    for (std::size_t kind = 0; kind < kSanitizerToolNames.size(); ++kind) {
      const SanitizerLog log = parse(records(kernel)[kind]);
      EXPECT_EQ(log.proofs.contains(kernel), kind == tool) << kernel << kind;
      EXPECT_TRUE(log.findings.empty());
    }
  }
}

Finding only_finding(const Words& lines) {
  const SanitizerLog log = parse(lines);
  EXPECT_EQ(log.unexplained, "");
  EXPECT_EQ(log.findings.size(), 1U);
  return log.findings.at(0);
}

TEST(SanitizerLog, AKernelNeedsNoOffset) {
  for (const char* line : {"    at void ops::scan<int>(T1 *, int) in /src/my ops/scan.cuh:88",
                           "    at /src/my ops/scan.cuh:88:void ops::scan<int>(T1 *, int) [0x40]"}) {
    EXPECT_EQ(only_finding({"Invalid __global__ read of size 4 bytes", line}).stack.at(0),
              (Frame{"ops::scan<int>", "device", "/src/my ops/scan.cuh", 88}));
  }
}

TEST(SanitizerLog, AnAllocationThatIsFarAwayIsNotBlamed) {
  const Finding finding = only_finding(
      {"Invalid __global__ read of size 4 bytes", "    Address 0x7f8a27200640 is out of bounds",
       "    and is 593,361,567,745 bytes after the nearest allocation at 0x7f0000000000 of size 1,600 bytes"});
  EXPECT_FALSE(finding.buffer);
  EXPECT_THAT(finding.message, HasSubstr("0x7f8a27200640, far from any allocation"));
}

TEST(SanitizerLog, AWideAccessThatStartsInsideIsAtFaultFromTheEndOn) {
  const Finding finding =
      only_finding({"Invalid __global__ read of size 16 bytes", "    Address 0x7f0000000000 is out of bounds",
                    "    and is inside the nearest allocation at 0x7f0000000000 of size 4 bytes"});
  EXPECT_THAT(finding.message, HasSubstr("the first byte past the end of self (4 bytes)"));
}

TEST(SanitizerLog, RarerRecordsKeepTheirMeaning) {
  EXPECT_EQ(only_finding({"Free-before-alloc on allocation of size 256 bytes at 0x7f0000000000",
                          "    Address 0x7f0000000000 is potentially free'd before it is allocated"})
                .kind,
            FindingKind::invalid_free);
  const Finding unknown = only_finding({"Invalid __shared__ ? of size 8 bytes", "    at k()+0x10"});
  EXPECT_EQ(unknown.kind, FindingKind::out_of_bounds_read);
  EXPECT_EQ(unknown.message, "Invalid __shared__ access of size 8 bytes");
  EXPECT_EQ(only_finding({"Potential invalid __shared__ read of size 4 bytes", "    at k(int *)+0x170",
                          "    Address 0x1000400 is located in a block that might not have entered yet"})
                .kind,
            FindingKind::race);
}

TEST(SanitizerLog, InitcheckNamesTheBufferThatHoldsTheAddress) {
  const auto message = [](const std::string& address) {
    return only_finding(
               {"Uninitialized __global__ memory read of size 4 bytes", "    at k()+0x70", "    Address " + address})
        .message;
  };
  EXPECT_THAT(message("0x7f0000000010"), testing::EndsWith("byte 16 of self (1600 bytes)"));
  EXPECT_THAT(message("0x7f0000000640"), testing::EndsWith("at 0x7f0000000640"));
}

TEST(SanitizerLog, AnAssertIsNoFinding) {
  const SanitizerLog log = parse({"Warp assert", "    at k()+0x10", "    by thread (0,0,0) in block (0,0,0)", "",
                                  "ERROR SUMMARY: 300 errors", "ERROR SUMMARY: 299 errors were not printed."});
  EXPECT_TRUE(log.saw_assert && log.findings.empty() && log.unexplained.empty());
}

TEST(SanitizerLog, PyTorchsOwnKernelsFoldByPythonLineAndOthersDoNot) {
  Words lines;
  for (const std::string kernel : {"at::native::index_kernel", "mine"}) {
    for (const std::string line : {"7", "9", "9"}) {
      lines.insert(lines.end(), {"Invalid __global__ read of size 4 bytes", "    at " + kernel + "()+0x10",
                                 "        Host Frame: cudaLaunchKernel [0x73a] in libcudart.so.13",
                                 "        Host Frame: <module> in /home/a:b/train.py:" + line, ""});
    }
  }
  const SanitizerLog log = parse(lines);
  ASSERT_EQ(log.findings.size(), 3U);
  EXPECT_EQ(log.findings[1].program.value_or(ProgramPlace{}).python_stack,
            (Stack{{"<module>", "", "/home/a:b/train.py", 9}}));
  EXPECT_EQ(log.findings[1].stack.size(), 2U);
}

TEST(SanitizerLog, ARecordEndsOnlyWithItsEmptyLine) {
  const std::string whole = log_of({"Invalid __global__ write of size 4 bytes", "    at proof+0x30", ""});
  for (std::size_t length = 0; length < whole.size(); ++length)
    EXPECT_EQ(end_of_record_with(whole.substr(0, length), "proof"), 0U) << length;
  EXPECT_EQ(end_of_record_with(whole + "========= Inv", "proof"), whole.size());
}

}  // namespace
}  // namespace memprobe
