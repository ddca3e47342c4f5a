#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "supervisor/probes/hunt/hunt.h"

namespace memprobe {
namespace {

constexpr const char* kHuntHelp =
    R"(PATTERN... are shell patterns over operator names. Default: what --load and --import register, else aten::*.

Examples:
  memprobe hunt --import fbgemm_gpu
  memprobe hunt 'aten::*pool*' --minutes 2
  memprobe hunt --load libmylib.so --from tests.plan --baseline known.json --format junit)";

/// N/N is the same shard as 0/N, so that a job array may count from either.
void parse_shard(Text text, HuntOptions& options) {
  const Words numbers = split(text, '/');
  if (numbers.size() != 2) throw UsageError(quote(text) + " is not I/N, such as 2/8");
  const std::int64_t shards = parse_integer(numbers[1], 1, kMaxCases);
  options.shards = static_cast<std::uint64_t>(shards);
  options.shard = static_cast<std::uint64_t>((parse_integer(numbers[0], 0, shards) + shards - 1) % shards);
}

}  // namespace

Subcommand hunt_command(HuntOptions& options) {
  return {.description = "Generate inputs for every operator of a library, and check each call",
          .epilogue = kHuntHelp,
          .options = {{"--cases", "N", "Cases for each operator (default 500, or with --minutes as many as fit)",
                       [&](Text text) { options.cases = parse_integer(text, 1); }},
                      {"--minutes", "N",
                       "Time for the whole hunt, which the operators share; it may have a unit, as in 30s",
                       [&](Text text) { options.minutes = parse_seconds(text, 60) / 60; }},
                      {"--shard", "I/N", "Hunt only the I-th of N parts of the operators, counted from 1 or from 0",
                       [&](Text text) { parse_shard(text, options); }}},
          .take_words = [&](const Words& patterns) { options.patterns = patterns; },
          .take_plan_line = [&](Planner line) { options.given.push_back(std::move(line)); }};
}

}  // namespace memprobe
