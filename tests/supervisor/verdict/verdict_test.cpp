// From what the supervisor saw to a verdict, with plain values and no process.

#include "supervisor/verdict/judge.h"

#include <gmock/gmock.h>
#include <sys/wait.h>

#include <csignal>

#include "supervisor/probes/align/align.h"
#include "supervisor/probes/op/operator_judge.h"
#include "supervisor/report/tally.h"
#include "supervisor/verdict/diagnose.h"
#include "supervisor/verdict/fingerprint.h"
#include "supervisor/verdict/obstacles.h"

namespace memprobe {
namespace {

using testing::HasSubstr;

Fault access(Access how, std::int64_t offset, std::array<char, 62> name = {"input"}, std::uint64_t serial = 1) {
  constexpr std::int64_t kAddress = 0x10000;
  return {{.kind = FaultKind::guard_page,
           .access = how,
           .address = static_cast<std::uint64_t>(kAddress + offset),
           .block = {.serial = serial, .address = kAddress, .size_bytes = 256, .tensor = true, .name = name}}};
}

Result verdict(const Observation& seen, const Settings& settings = {}, Origin origin = Origin::user,
               bool known_valid = false) {
  return judge({.work = OperatorRequest{}, .rules = {.origin = origin, .known_valid = known_valid}}, seen,
               judge_operator, settings);
}

TEST(Diagnose, ReadPastEndNamesTheInputAndTheDistance) {
  const Finding finding = diagnose(access(Access::read, 260), {});
  EXPECT_EQ(finding.kind, FindingKind::out_of_bounds_read);
  EXPECT_EQ(finding.message, "read 4 bytes past the end of input (256 bytes)");
  EXPECT_EQ(finding.buffer.value().offset_bytes, 260);
}

TEST(Diagnose, TheFirstBytePastTheEndIsCalledThatAndGetsItsElement) {
  EXPECT_EQ(diagnose(access(Access::read, 256, {"_0"}), {{1, {1, "_0", BufferRole::input, 8}}}).message,
            "read the first byte past the end of the input _0 (256 bytes): element 32, where the last is 31");
  EXPECT_EQ(diagnose(access(Access::read, 256, {}), {{1, {1, "_0", BufferRole::output, 8}}}).message,
            "read the first byte past the end of the output _0 (256 bytes): element 32, where the last is 31");
}

TEST(Diagnose, ABufferFromAnEarlierStepSaysSo) {
  Fault fault = access(Access::read, 260, {});
  fault.step = 1;
  EXPECT_THAT(diagnose(fault, {{1, {1, "output", BufferRole::output, 4, 0}}}).message,
              HasSubstr("the output of step 0 (256"));
  EXPECT_THAT(diagnose(fault, {{1, {1, "output", BufferRole::output, 4, 1}}}).message, HasSubstr("the output (256"));
}

TEST(Diagnose, WriteBeforeStartHasANegativeOffsetAndTakesTheOutputsName) {
  const Finding finding = diagnose(access(Access::write, -8, {}), {{1, {1, "values", BufferRole::output, 4}}});
  EXPECT_EQ(finding.message, "wrote 8 bytes before the start of the output values (256 bytes): element -2");
  EXPECT_EQ(finding.buffer.value().offset_bytes, -8);
}

TEST(Verdict, TheFirstFaultStandsAloneAndIgnoringItShowsTheNext) {
  const Observation seen{.evidence = OperatorEvidence{},
                         .faults = {access(Access::read, 256), access(Access::write, 256, {"other"}, 2)}};
  EXPECT_EQ(verdict(seen).findings.size(), 1U);
  const Result result = verdict(seen, {.ignore = {{FindingKind::out_of_bounds_read, "input"}}});
  EXPECT_EQ(result.findings.at(0).kind, FindingKind::out_of_bounds_write);
  EXPECT_EQ(result.expected_findings.size(), 1U);
  EXPECT_TRUE(verdict(seen, {.ignore = {{FindingKind::out_of_bounds_read, "in"}}}).expected_findings.empty());
}

TEST(Verdict, ThePlusEqualsOfAnIgnoredReadIsNoSecondFinding) {
  const Observation seen{.evidence = OperatorEvidence{},
                         .faults = {access(Access::read, 256), access(Access::write, 256)}};
  EXPECT_EQ(verdict(seen, {.ignore = {{FindingKind::out_of_bounds_read}}}).status, Status::pass);
}

TEST(Verdict, ExitIsACrashAndSigkillIsAnError) {
  EXPECT_EQ(verdict({.process = {.ending = Ending::died, .wait_status = W_EXITCODE(0, 0)}}).findings.at(0).kind,
            FindingKind::crash);
  const Result killed = verdict({.process = {.ending = Ending::died, .wait_status = SIGKILL}});
  EXPECT_EQ(killed.status, Status::error);
  EXPECT_TRUE(killed.findings.empty());
}

TEST(Verdict, WhatAnExceptionMeansDependsOnWhoChoseTheInput) {
  const Observation seen{.evidence = OperatorEvidence{.thrown = Thrown{"no"}}};
  EXPECT_EQ(verdict(seen).status, Status::rejected);
  EXPECT_EQ(verdict(seen, {}, Origin::user, true).status, Status::error);
  EXPECT_EQ(verdict(seen, {}, Origin::default_set, true).status, Status::skip);
  EXPECT_EQ(verdict({.evidence = OperatorEvidence{.thrown = Thrown{"no", true}}}).status, Status::error);
}

TEST(Verdict, NoEvidenceIsNoPass) {
  EXPECT_EQ(verdict({}).status, Status::error);
  EXPECT_EQ(verdict({.process = {.ending = Ending::stopped}}, {}, Origin::variation).status, Status::error);
  EXPECT_EQ(verdict({.detector = {.unproven = Trouble{}}, .evidence = OperatorEvidence{}}).status, Status::error);
}

TEST(Verdict, WhatTheMachineDidIsNoFinding) {
  const Fault sent{{.signal = SIGSEGV, .from_outside = true, .last = true}};
  const Fault cpu_limit{{.kind = FaultKind::stuck, .signal = SIGXCPU, .last = true}};
  for (const Observation& seen :
       {Observation{.process = {.ending = Ending::starved}},
        {.process = {.ending = Ending::died, .wait_status = SIGTERM}},
        {.process = {.ending = Ending::died, .wait_status = SIGSEGV}, .faults = {sent}},
        {.process = {.ending = Ending::died, .wait_status = SIGXCPU}, .faults = {cpu_limit}}}) {
    const Result result = verdict(seen, {}, Origin::variation);
    EXPECT_EQ(result.status, Status::error) << result.reason;
    EXPECT_EQ(result.obstacle, Obstacle::busy_machine);
  }
  EXPECT_EQ(verdict({.process = {.ending = Ending::timed_out, .began = false}}).status, Status::error);
}

TEST(Obstacles, AVariationIsSkippedOnlyOverItsBudgetOrWhereItDoesNotApply) {
  using enum Obstacle;
  for (const Obstacle obstacle : {over_budget, misuse, not_applicable, unsupported, cannot_call})
    EXPECT_EQ(status_for(obstacle, Origin::variation, {}), Status::skip);
  for (const Obstacle obstacle :
       {failed, busy_machine, detector_failed, not_repeatable, broken_torch, no_torch, no_gpu})
    EXPECT_EQ(status_for(obstacle, Origin::variation, {}), Status::error);
}

TEST(Obstacles, WhatIsAbsentMayBeOptionalAndWhatIsBrokenNever) {
  const Settings optional{.torch_need = Need::optional, .gpu_need = Need::optional};
  EXPECT_EQ(status_for(Obstacle::no_torch, Origin::user, optional), Status::skip);
  EXPECT_EQ(status_for(Obstacle::no_gpu, Origin::user, optional), Status::skip);
  EXPECT_EQ(status_for(Obstacle::broken_torch, Origin::extra, optional), Status::error);
  EXPECT_EQ(status_for(Obstacle::no_torch, Origin::extra, {}), Status::skip);
  EXPECT_EQ(status_for(Obstacle::no_torch, Origin::extra, {.torch_need = Need::required}), Status::error);
}

TEST(Diagnose, AnAccessThatMissesAFreedBlockIsNotAboutThatBlock) {
  const auto near_freed = [](std::int64_t offset) {
    Fault fault = access(Access::read, offset);
    fault.record.block.freed = true;
    fault.freed_at = {{"release"}};
    return diagnose(fault, {});
  };
  EXPECT_EQ(near_freed(255).kind, FindingKind::use_after_free);
  for (const std::int64_t offset : {-4096, 1 << 20}) {
    EXPECT_EQ(near_freed(offset).kind, FindingKind::out_of_bounds_read);
    EXPECT_FALSE(near_freed(offset).buffer);
    EXPECT_TRUE(near_freed(offset).freed_at.empty());
  }
}

TEST(Verdict, AnExpectationNeverTurnsAnErrorGreen) {
  Result result{.status = Status::error};
  apply_expectation({FindingKind::crash}, result);
  EXPECT_EQ(result.status, Status::error);
  result.status = Status::pass;
  apply_expectation({FindingKind::crash}, result);
  EXPECT_EQ(result.findings.at(0).kind, FindingKind::unexpected);
}

TEST(Align, TheFindingSaysWhetherTheStandardAllowsIt) {
  const auto message = [](Allocator allocator, std::uint64_t size_bytes) {
    Result result;
    judge_align(AlignRequest{allocator, size_bytes, 16, 10}, {.evidence = AlignEvidence{10, 5, 8, 8}}, result);
    return result.findings.at(0).message;
  };
  EXPECT_THAT(message(Allocator::malloc, 8), HasSubstr("allows this since C23"));
  EXPECT_THAT(message(Allocator::malloc, 16), HasSubstr("does not allow"));
  EXPECT_THAT(message(Allocator::posix_memalign, 2), HasSubstr("does not allow"));
}

TEST(Cause, IgnoresDtypesAndPlumbingButNotTheKernel) {
  const auto cause = [](const char* kernel) {
    return fingerprint({.stack = {{"memcpy", "libc.so.6"}, {kernel, "a.so"}, {"c10::impl::call", "a.so"}}});
  };
  EXPECT_EQ(cause("blur<float>"), cause("blur<double>"));
  EXPECT_NE(cause("blur<float>"), cause("sharpen<float>"));
}

TEST(ExitCode, IsZeroOnlyWhenSomethingPassedAndNothingIsWrong) {
  const auto code = [](std::initializer_list<Status> statuses) {
    Report report;
    for (const Status status : statuses) report.results.push_back({.status = status});
    return Tally(report).exit_code();
  };
  EXPECT_EQ(code({Status::pass, Status::skip, Status::rejected}), 0);
  EXPECT_EQ(code({Status::error, Status::fail}), 1);
  EXPECT_EQ(code({Status::pass, Status::error}), 3);
  EXPECT_EQ(code({Status::skip, Status::rejected}), 3);
  EXPECT_EQ(code({}), 3);
  const Report strict{.results = {{.status = Status::pass}, {.status = Status::rejected, .strict = true}}};
  EXPECT_EQ(Tally(strict).exit_code(), 3);
}

}  // namespace
}  // namespace memprobe
