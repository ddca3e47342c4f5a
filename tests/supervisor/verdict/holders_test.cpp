#include <gmock/gmock.h>

#include "supervisor/verdict/holders/savings.h"

namespace memprobe {
namespace {

constexpr std::int64_t kOneMebibyte = 1 << 20;

HolderPath entry_of(const std::string& variable, const std::string& key, std::uint32_t entries = 3) {
  return {{StepKind::name, variable}, {StepKind::item, key, entries}};
}

Holding holding(std::int64_t mebibytes, std::vector<HolderPath> paths, HoldingKind kind = HoldingKind::plain) {
  return {.kind = kind, .bytes = mebibytes * kOneMebibyte, .paths = std::move(paths)};
}

Holder holder_among(const Holdings& holdings) { return holder_of(holdings).value_or(Holder()); }

TEST(Holders, AKeyIsNamedOnlyIfItHasNearlyAll) {
  EXPECT_EQ(holder_among({holding(95, {entry_of("d", "'a'")}), holding(5, {entry_of("d", "'b'")})}).path, "d['a']");
  const Holder both = holder_among({holding(60, {entry_of("d", "'a'")}), holding(40, {entry_of("d", "'b'")})});
  EXPECT_THAT(std::tie(both.path, both.container, both.entries), testing::FieldsAre("d[*]", "d", 3));
}

TEST(Holders, ASecondOneIsNamedIfItHoldsMuch) {
  const auto second_beside = [](std::int64_t mebibytes) {
    return holder_among({holding(60, {entry_of("one", "*")}), holding(mebibytes, {entry_of("two", "*")})}).other_path;
  };
  EXPECT_EQ(second_beside(40), "two[*]");
  EXPECT_EQ(second_beside(5), "");
}

TEST(Holders, NativeCodeIsTheHolderOnlyOfMostAndNeverByAGuess) {
  const auto kind_beside = [](std::int64_t mebibytes) {
    return holder_among({holding(10, {entry_of("kept", "*")}), holding(mebibytes, {}, HoldingKind::native)}).kind;
  };
  EXPECT_EQ(kind_beside(10), HoldingKind::plain);
  EXPECT_EQ(kind_beside(90), HoldingKind::native);
  EXPECT_FALSE(holder_of({}));
  EXPECT_FALSE(holder_of({holding(0, {}, HoldingKind::native)}));
}

TEST(Holders, ARowGetsOnlyWhatHoldsNearlyAllOfIt) {
  const auto of_all = [](const Holdings& holdings) {
    const Holder holder = holder_of_all(holdings, 100 * kOneMebibyte).value_or(Holder());
    return holder.path + "," + holder.other_path;
  };
  const auto field = [](const char* name) {
    return HolderPath{{StepKind::name, "model"}, {StepKind::attribute, name}};
  };
  EXPECT_EQ(of_all({holding(90, {field("weight")}), holding(10, {field("bias")})}), "model.weight,");
  EXPECT_EQ(of_all({holding(50, {field("weight")}), holding(50, {field("bias")})}), "model,");
  EXPECT_EQ(of_all({holding(55, {entry_of("one", "*")}), holding(45, {entry_of("two", "*")})}), "one[*],two[*]");
  EXPECT_EQ(of_all({holding(20, {field("weight")})}), ",");
}

/// At a peak of 1000 MiB on line 1, site 0 has 400 MiB. A stack's number is its line.
class Savings : public testing::Test {
 protected:
  std::int64_t saved_mebibytes(const Holding& held) {
    HoldingHistory history;
    history.add(1, {{0, {400 * kOneMebibyte, true, {held}}}});
    const std::vector<Saving> savings = savings_in(evidence, history);
    return savings.empty() ? 0 : savings[0].bytes / kOneMebibyte;
  }

  static HighMoment moment(std::int64_t mebibytes, std::uint32_t line, std::uint32_t of_site) {
    return {mebibytes * kOneMebibyte, 1, line, {{0, of_site * 1024}}};
  }

  PeakEvidence evidence{.peak = moment(1000, 1, 400), .sites = {{0, {9}}}, .python_stack_of = [](std::uint32_t line) {
                          return Stack{{"main", "python", "train.py", static_cast<int>(line)}};
                        }};
};

TEST_F(Savings, AnotherMomentOrProcessLimitsOneAndASmallOneIsLeftOut) {
  const Holding garbage = holding(400, {}, HoldingKind::cycle);
  EXPECT_EQ(saved_mebibytes(garbage), 400);
  evidence.other_moments = {moment(900, 2, 200)};
  EXPECT_EQ(saved_mebibytes(garbage), 300);
  evidence.floor_bytes = 940 * kOneMebibyte;
  EXPECT_EQ(saved_mebibytes(garbage), 60);
  evidence.floor_bytes = 960 * kOneMebibyte;
  EXPECT_EQ(saved_mebibytes(garbage), 0);
}

TEST_F(Savings, ViewsKeepWhatTheyUse) {
  Holding views = holding(400, {entry_of("features", "*")}, HoldingKind::view);
  views.used_bytes = 100 * kOneMebibyte;
  EXPECT_EQ(saved_mebibytes(views), 300);
}

TEST_F(Savings, AVariableIsNotFreedAtAMomentThatNeedsIt) {
  Holding variable = holding(400, {{{StepKind::name, "logits"}}});
  variable.variable = 1;
  evidence.idle_variables[1] = {"logits", "train.py", "main", 0, {1, 2}};
  evidence.other_moments = {moment(950, 2, 400), moment(800, 3, 400)};
  EXPECT_EQ(saved_mebibytes(variable), 200);
}

TEST_F(Savings, AGraphCountsOnlyOnceItIsKnownNeverToRun) {
  const Holding graph = holding(400, {}, HoldingKind::graph);
  EXPECT_EQ(saved_mebibytes(graph), 0);
  evidence.ended_well = true;
  EXPECT_EQ(saved_mebibytes(graph), 400);
  evidence.stacks_that_ran = {9};
  EXPECT_EQ(saved_mebibytes(graph), 0);
}

}  // namespace
}  // namespace memprobe
