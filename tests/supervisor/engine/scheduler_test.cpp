// The engine on a fake runner: no process is started.

#include "supervisor/engine/scheduler.h"

#include <gmock/gmock.h>

#include <csignal>
#include <map>
#include <set>

#include "supervisor/detectors/table.h"
#include "supervisor/probes/op/operator_judge.h"

namespace memprobe {
namespace {

using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

/// One attempt as the fake worker meets it. A case's number is its seed.
struct Asked {
  std::uint64_t number = 0;
  OperatorRequest request;
  bool alone = true;
  bool without_tool = false;
  double timeout_seconds = 0;
  int earlier_attempts = 0;  ///< of this case

  [[nodiscard]] bool aligned() const { return request.tensor_alignment_bytes == 64; }
};

Observation clean() { return {.detector = {{"fake"}}, .evidence = OperatorEvidence{}}; }
Observation crashed() {
  return {.process = {.ending = Ending::died, .wait_status = SIGSEGV}, .faults = {{{.signal = SIGSEGV, .last = true}}}};
}
Observation troubled(Obstacle obstacle) { return {.evidence = Trouble{obstacle, "trouble"}}; }

/// Finishes one lane at each wait, in an order that is not that of their starts, and holds the scheduler to the rules.
class FakeRunner final : public CaseRunner {
 public:
  using Behaviour = std::function<Observation(const Asked&)>;

  FakeRunner(std::size_t lane_count, Behaviour behaviour) : lane_count_(lane_count), behaviour_(std::move(behaviour)) {}

  [[nodiscard]] std::size_t lanes() const override { return lane_count_; }
  [[nodiscard]] std::string torch_version() const override { return "9.9"; }
  void drop_process(std::size_t lane) override { used_.erase(lane); }

  void start(std::size_t lane, Attempt attempt) override {
    EXPECT_LT(lane, lane_count_);
    EXPECT_TRUE(running_.emplace(lane, std::move(attempt)).second) << "the lane was busy";
    most_running = std::max(most_running, running_.size());
  }

  std::vector<Finished> wait() override {
    const auto next = running_.extract(std::next(running_.begin(), random_.between(0, std::ssize(running_) - 1)));
    const Attempt& attempt = next.mapped();
    const auto& request = std::get<OperatorRequest>(attempt.work);
    const bool alone = used_.insert(next.key()).second || attempt.fresh_process;
    asked.push_back({request.program.seed, request, alone, attempt.without_tool, attempt.limits.timeout_seconds,
                     attempts_[request.program.seed]++});
    Observation seen = behaviour_(asked.back());
    seen.process.alone = alone;
    if (seen.process.ending != Ending::finished) drop_process(next.key());
    return {{next.key(), std::move(seen)}};
  }

  std::vector<Asked> asked;
  std::size_t most_running = 0;

 private:
  std::size_t lane_count_;
  Behaviour behaviour_;
  Random random_{1};
  std::map<std::size_t, Attempt> running_;
  std::set<std::size_t> used_;
  std::map<std::uint64_t, int> attempts_;
};

Case numbered(std::uint64_t number) {
  return {
      .label = {.title = std::to_string(number), .words = {std::to_string(number)}},
      .work = OperatorRequest{{.seed = number}},
      .family = {
          .vary = [](Random& random) { return numbered(100 + random.index(1'000'000)); },
          .smaller = [number] { return number > 100 ? std::vector{numbered(number / 2 | 1U)} : std::vector<Case>(); }}};
}

class Engine : public testing::Test {
 protected:
  std::vector<Result> run(std::uint64_t case_count, const FakeRunner::Behaviour& behaviour, std::size_t lanes = 1) {
    std::vector<Case> cases;
    for (std::uint64_t number = 0; number < case_count; ++number) cases.push_back(numbered(number));
    std::vector<Result> results;
    Scheduler(runner.emplace(lanes, behaviour), judge_operator, *detector, settings)
        .run(
            cases, [](std::size_t done, std::size_t total) { EXPECT_LE(done, total); },
            [&](Outcome outcome) { results.push_back(std::move(outcome.result)); });
    return results;
  }

  static std::vector<Status> statuses(const std::vector<Result>& results) {
    std::vector<Status> all;
    all.reserve(results.size());
    for (const Result& result : results) all.push_back(result.status);
    return all;
  }

  std::unique_ptr<Detector> detector = make_detector({});

  Settings settings;
  std::optional<FakeRunner> runner;
};

TEST_F(Engine, FillsEveryLaneAndReportsInTheOrderOfTheCases) {
  const auto results = run(
      50, [](const Asked&) { return clean(); }, 4);
  EXPECT_EQ(runner->most_running, 4U);
  EXPECT_EQ(runner->asked.size(), 50U);
  ASSERT_EQ(results.size(), 50U);
  for (std::size_t i = 0; i < results.size(); ++i) EXPECT_EQ(results[i].title, std::to_string(i));
  EXPECT_THAT(statuses(results), Each(Status::pass));
  EXPECT_EQ(results[0].torch, "9.9");
}

TEST_F(Engine, AFaultAfterOtherCasesCountsOnceItShowsAlone) {
  const auto results = run(3, [](const Asked& asked) { return asked.number == 1 ? crashed() : clean(); });
  EXPECT_THAT(statuses(results), ElementsAre(Status::pass, Status::fail, Status::pass));
  EXPECT_FALSE(runner->asked[1].alone);
  EXPECT_TRUE(runner->asked[2].alone);
}

TEST_F(Engine, AFaultThatNeverShowsAloneIsNeitherAPassNorThatCasesFault) {
  const auto results = run(2, [](const Asked& asked) { return asked.alone ? clean() : crashed(); });
  EXPECT_EQ(results[1].status, Status::error);
  EXPECT_EQ(results[1].obstacle, Obstacle::not_repeatable);
}

TEST_F(Engine, AProcessThatHadAFindingRunsNothingMore) {
  const auto results = run(2, [](const Asked& asked) {
    Observation seen = clean();
    if (asked.number == 0) std::get<OperatorEvidence>(seen.evidence).modified_inputs = {{"x"}};
    return seen;
  });
  EXPECT_THAT(statuses(results), ElementsAre(Status::fail, Status::pass));
  EXPECT_TRUE(runner->asked.at(1).alone);
}

TEST_F(Engine, ACrashThatFollowsTheAlignmentIsExcusedAfterThePaddingWasVaried) {
  const auto results = run(1, [](const Asked& asked) { return asked.aligned() ? clean() : crashed(); });
  EXPECT_EQ(results[0].status, Status::pass);
  EXPECT_THAT(results[0].notes, Contains(HasSubstr("aligned to 64 bytes")));
  EXPECT_TRUE(runner->asked.at(1).request.vary_padding);
}

TEST_F(Engine, AnIntermittentCrashIsNeverTakenForAlignment) {
  for (int period = 2; period <= 20; ++period) {
    const auto results =
        run(1, [&](const Asked& asked) { return asked.earlier_attempts % period == 0 ? crashed() : clean(); });
    ASSERT_EQ(results[0].status, Status::fail) << period;
    EXPECT_EQ(results[0].findings[0].kind, FindingKind::crash);
  }
}

TEST_F(Engine, ACrashThatCouldNotBeTriedAlignedIsNoPass) {
  EXPECT_EQ(
      run(1, [](const Asked& asked) { return asked.aligned() ? troubled(Obstacle::failed) : crashed(); })[0].status,
      Status::error);
}

TEST_F(Engine, ADetectorThatAlignsAsLibTorchDoesNeedsOneRun) {
  detector = make_detector({.sanitizer = Sanitizer::valgrind});
  EXPECT_EQ(run(1, [](const Asked&) { return crashed(); })[0].status, Status::fail);
  EXPECT_EQ(runner->asked.size(), 1U);
}

TEST_F(Engine, ACrashUnderSqueezedBlocksIsANoteButABusyMachineIsNot) {
  const auto when_squeezed = [&](const Observation& squeezed) {
    return run(1, [&](const Asked& asked) {
      Observation seen = clean();
      std::get<OperatorEvidence>(seen.evidence).slack_needs = Squeeze::plain_blocks;
      return asked.request.squeeze == Squeeze::none ? seen : squeezed;
    })[0];
  };
  EXPECT_THAT(when_squeezed(crashed()).notes, Contains(HasSubstr("counts on the alignment")));
  EXPECT_EQ(when_squeezed({.process = {.ending = Ending::starved}}).obstacle, Obstacle::busy_machine);
}

TEST_F(Engine, WithoutItsSanitizerAGpuCaseCanFailButNotPass) {
  detector = make_detector({.gpu = 0});
  const auto results = run(2, [](const Asked& asked) {
    if (!asked.without_tool) return Observation{.detector = {.unproven = Trouble{Obstacle::detector_failed, "blind"}}};
    return asked.number == 0 ? clean() : crashed();
  });
  EXPECT_THAT(statuses(results), ElementsAre(Status::error, Status::fail));
  EXPECT_THAT(results[0].reason, HasSubstr("blind"));
}

TEST_F(Engine, ASweepSkipsWhatIsOverItsBudgetAndNotWhatFailedToRun) {
  settings.sweep = 30;
  for (const auto& [obstacle, status] :
       {std::pair{Obstacle::over_budget, Status::skip}, {Obstacle::failed, Status::error}}) {
    const auto all = statuses(run(
        1, [why = obstacle](const Asked& asked) { return asked.number == 0 ? clean() : troubled(why); }, 3));
    EXPECT_EQ(std::count(all.begin(), all.end(), status), 29);
  }
}

TEST_F(Engine, ASweepFoldsAndShrinksAlikeOnAnyNumberOfLanes) {
  settings.sweep = 100;
  const auto titles = [&](std::size_t lanes) {
    Words all;
    for (const Result& result : run(
             1, [](const Asked& asked) { return asked.number % 2 == 1 ? crashed() : clean(); }, lanes)) {
      all.push_back(result.title);
      if (result.status != Status::fail) continue;
      EXPECT_LE(std::stoi(result.title), 100);
      EXPECT_GT(result.findings[0].count, 30U);
    }
    return all;
  };
  const Words alone = titles(1);
  EXPECT_LT(alone.size(), 70U);
  EXPECT_EQ(titles(5), alone);
}

Case one_less_each_time(std::uint64_t number) {
  Case planned = numbered(number);
  planned.family.smaller = [number] { return std::vector{one_less_each_time(number - 1)}; };
  return planned;
}

TEST_F(Engine, ShrinkingEndsAfterACountOfTriesAndSaysSo) {
  settings.shrink = true;
  Result shrunk;
  Scheduler(runner.emplace(2, [](const Asked&) { return crashed(); }), judge_operator, *detector, settings)
      .run(
          {one_less_each_time(1000)}, [](std::size_t, std::size_t) {},
          [&](Outcome outcome) { shrunk = std::move(outcome.result); });
  EXPECT_EQ(shrunk.title, "400");
  EXPECT_THAT(shrunk.notes, ElementsAre("shrunk from 1000", HasSubstr("after 600 tries")));
}

TEST_F(Engine, OnlyTheFirstSlowVariationsGetTheFullTimeout) {
  settings.sweep = 6;
  const auto results = run(1, [](const Asked& asked) {
    return asked.timeout_seconds < 5 ? Observation{.process = {.ending = Ending::timed_out}} : clean();
  });
  using enum Status;
  EXPECT_THAT(statuses(results), ElementsAre(pass, pass, pass, skip, skip, skip));
}

}  // namespace
}  // namespace memprobe
