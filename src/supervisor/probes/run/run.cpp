#include "supervisor/probes/run/run.h"

#include "common/base/errors.h"
#include "common/base/names.h"

namespace memprobe {
namespace {

Words scope_names() { return {"tensors", "extensions", "all"}; }
Words side_names() { return {"end", "start", "random"}; }

}  // namespace

Subcommand run_command(RunOptions& options) {
  ProgramOptions& guard = options.guard;
  const auto take_command = [&](const Words& command) {
    if (command.empty()) throw UsageError("run needs a command, such as: memprobe run -- python train.py");
    options.command = command;
  };
  return {
      .description = "Find memory faults in a whole program, unmodified and at native speed",
      .epilogue =
          "-- COMMAND... is any command whose processes load PyTorch. The text report goes to stderr. In --output, "
          "{host} and {rank} are filled in.\n\n"
          "Examples:\n  memprobe run -- python train.py\n  memprobe run --format junit --output memory.xml -- pytest "
          "tests/",
      .options = {{"--guard", "WHAT",
                   "tensors; extensions (default): also what native code outside Python and LibTorch allocates; all: "
                   "LibTorch's scratch too",
                   [&](Text text) { guard.scope = static_cast<GuardScope>(parse_choice(text, scope_names())); },
                   scope_names()},
                  {"--side", "SIDE",
                   "Which end of each block lies against a closed page: end (default), start or random",
                   [&](Text text) { guard.side = static_cast<Side>(parse_choice(text, side_names())); }, side_names()},
                  {"--unset", "", "Also find results that depend on tensor memory that was never written; this is slow",
                   [&](Text) { guard.unset = true; }}},
      .take_command = take_command};
}

std::vector<Case> plan_run(const RunOptions& options, const Catalog& /*catalog*/, const Settings& settings) {
  ProgramOptions guard = options.guard;
  guard.seed = settings.seed;
  const std::string scope = scope_names().at(static_cast<std::size_t>(guard.scope));
  const std::string side = side_names().at(static_cast<std::size_t>(guard.side));
  CaseLabel label{.title = shell_command(options.command),
                  .command = options.command,
                  .params = {{"command", options.command}, {"guard", scope}, {"side", side}, {"unset", guard.unset}}};
  label.name = label.title;
  if (guard.scope != GuardScope::extensions) label.words.insert(label.words.end(), {"--guard", scope});
  if (guard.side != Side::end) label.words.insert(label.words.end(), {"--side", side});
  if (guard.side == Side::random) label.words.insert(label.words.end(), {"--seed", std::to_string(guard.seed)});
  if (guard.unset) label.words.emplace_back("--unset");
  return {{.label = label,
           .work = ProgramRequest{options.command, guard, settings.timeout_seconds, settings.data_on_stdout},
           .rules = {.lists_every_fault = true}}};
}

}  // namespace memprobe
