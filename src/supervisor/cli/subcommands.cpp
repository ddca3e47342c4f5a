#include <fmt/format.h>

#include <unistd.h>

#include "common/base/errors.h"
#include "common/base/names.h"
#include "common/base/numbers.h"
#include "supervisor/cli/options.h"
#include "supervisor/process/installation.h"

namespace memprobe {
namespace {

void add_requirement(Text text, CheckOptions& check) {
  const std::string what = lowercase(text);
  check.requires_torch = check.requires_torch || what == "torch";
  if (what == "torch") return;
  const auto [type, count] = split_device(what);
  if (type == "cpu" || type == "all" || type == "torch" || count == 0)
    throw UsageError(quote(text) + " is not one of torch, a type of device such as cuda, or TYPE:COUNT from 1 on");
  check.required_devices[type] = static_cast<std::size_t>(count.value_or(1));
}

Option baseline_option(Invocation& target) {
  return {"--baseline", "REPORT",
          "Fail only on findings that this earlier report, or folder of reports, does not hold, or on a higher --peak; "
          "may repeat",
          [&](Text text) { target.settings.baselines.push_back(text); }};
}

/// Those that are about files around a probe, and not about its cases.
void add_file_options(const ProbeTraits& traits, Invocation& target, Subcommand& command) {
  if (traits.simulates) return;
  if (command.take_plan_line) {
    command.options.push_back(
        {"--from", "PLAN", "Start from the calls of this plan, such as run --record writes; may repeat",
         [&](Text text) { target.settings.plans.push_back(text == "-" ? text : absolute_path(text)); }});
  }
  if (traits.runs_program) {
    command.options.push_back({"--record", "PLAN",
                               "Write the program's distinct operator calls there, for check and hunt --from",
                               [&](Text text) {
                                 target.record = text;
                                 target.settings.records = true;
                               }});
  }
  if (traits.runs_program || traits.searches) command.options.push_back(baseline_option(target));
}

Subcommand ops_command(Invocation& target) {
  const auto take_patterns = [&](const Words& patterns) {
    if (!target.has_only({Format::text, Format::json})) throw UsageError("--format of ops is text or json");
    if (target.settings.torches.size() > 1) throw UsageError("ops lists one --torch at a time");
    target.operands = patterns;
  };
  return {.description = "List operators, with their schemas and back ends",
          .epilogue =
              "PATTERN... are shell patterns over operator names. Default: what --load and --import register, else "
              "aten::*.\n\nExamples:\n  memprobe ops 'aten::*pool*'\n  memprobe ops --import fbgemm_gpu --json",
          .take_words = take_patterns,
          .name = "ops"};
}

Subcommand check_command(Invocation& target) {
  CheckOptions& check = target.check;
  const auto take_plans = [&](const Words& plans) {
    if (check.level && !plans.empty()) throw UsageError("--level chooses the built-in suite, and a plan replaces that");
    target.operands = plans;
  };
  const Words levels{"quick", "standard", "deep"};
  return {"Run the built-in suite over all five probes, or plans of your own",
          "PLAN... are text files of memprobe command lines, or - for stdin. Common options hold for each line.\n\n"
          "Examples:\n  memprobe check --level quick\n  memprobe check --require torch --require cuda:8 --format "
          "junit\n  memprobe check --list > site.plan",
          {{"--level", "NAME", "quick, standard (default) or deep",
            [&, levels](Text text) { check.level = static_cast<Level>(parse_choice(text, levels)); }, levels},
           {"--require",
            "LIST",
            "torch, a type of device such as cuda, or TYPE:COUNT: what is an error to lack, and not a skip",
            [&](Text text) {
              for (const std::string& item : split(text, ',')) add_requirement(item, check);
            },
            {"torch", "cuda"}},
           {"--list", "", "Print the lines as a plan, and run nothing", [&](Text) { check.list = true; }},
           {"--only", "GLOB", "Keep the cases whose probe or id matches; may repeat",
            [&](Text text) { check.only.push_back(text); }},
           baseline_option(target)},
          {},
          take_plans,
          "check"};
}

void add_hosts(Text text, CompareOptions& compare) {
  refuse_digit_groups(text);
  if (read_integer(text)) {
    compare.host_count = static_cast<std::size_t>(parse_integer(text, 1));
    return;
  }
  if (text.find('[') != std::string::npos)
    throw UsageError(quote(text) + " has a range in it; `scontrol show hostnames` spells out the names");
  Words names = split(replaced(replaced(text, "\n", ","), " ", ","), ',');
  std::erase(names, "");
  if (names.empty()) throw UsageError(quote(text) + " is not a count or a list of host names");
  append(compare.hosts, names);
}

Subcommand compare_command(Invocation& target) {
  const auto take_reports = [&](const Words& reports) {
    if (reports.empty() && isatty(STDIN_FILENO) != 0)
      throw UsageError("compare needs reports: files, folders, or - for stdin");
    if (!target.has_only({Format::text, Format::json, Format::html}))
      throw UsageError("--format of compare is text, json or html");
    target.operands = reports;
  };
  return {"Group hosts whose reports agree, and show the odd ones",
          "REPORT... are files, folders or - for stdin, in JSON or JSON Lines.\n\nExamples:\n  srun --label memprobe "
          "check --json | memprobe compare -\n  memprobe compare today.json --baseline monday.json",
          {{"--baseline", "REPORT", "Show what is new, fixed and missing since this report",
            [&](Text text) { target.compare.baseline = text; }},
           {"--hosts", "N|NAME,...", "How many hosts, or which, must have reported; a missing one is exit code 3",
            [&](Text text) { add_hosts(text, target.compare); }}},
          {},
          take_reports,
          "compare"};
}

Subcommand report_command(Invocation& target) {
  const auto take_subject = [&](const Words& words) {
    if (words.size() > 1) throw UsageError("report takes one file or one pid; compare reads many reports");
    if (words.empty()) return;
    if (words[0].empty() || words[0].find_first_not_of("0123456789") != std::string::npos) target.operands = words;
    if (target.operands.empty()) target.job_pid = static_cast<int>(parse_count(words[0], 1, INT32_MAX));
  };
  return {
      .description = "Show a saved report in any format, or the report of a job that is still running",
      .epilogue =
          "FILE is a report in JSON or JSON Lines, or - for stdin. The exit code is that of the report.\nPID is any "
          "process of a job under run. None is needed inside the job, or if only one is running.\n\nExamples:\n  "
          "memprobe report peak.json --output peak.html\n  memprobe report\n  memprobe report 4711 --output now.html",
      .take_words = take_subject,
      .name = "report"};
}

Subcommand inspect_command(Invocation& target) {
  InspectOptions& inspect = target.inspect;
  const auto take_subject = [&](const Words& words) {
    if (words.size() != 1) throw UsageError("inspect takes one pid or one core file, such as: memprobe inspect 4711");
    const bool is_pid = !words[0].empty() && words[0].find_first_not_of("0123456789") == std::string::npos;
    is_pid ? void(inspect.pid = static_cast<int>(parse_count(words[0], 1, INT32_MAX))) : void(inspect.core = words[0]);
    if (!is_pid && inspect.watch_seconds)
      throw UsageError("--watch needs a running process, and a core file does not change");
    if (inspect.tolerance_bytes && !inspect.watch_seconds) throw UsageError("--tolerance needs --watch");
  };
  return {.description = "Tell who holds the memory of a Python process that is already running, or of a core file",
          .epilogue =
              "PID|CORE is a process, which is read together with its descendants, or a core file. Nothing is "
              "injected or stopped.\n\nExamples:\n  memprobe inspect 4711\n  memprobe inspect 4711 --watch 5m\n  "
              "memprobe inspect 4711 --baseline monday.json\n  memprobe inspect core.4711",
          .options = {{"--watch", "TIME", "Look several times over this long, and fail on a holder that grows steadily",
                       [&](Text text) { inspect.watch_seconds = parse_seconds(text); }},
                      {"--tolerance", "SIZE", "With --watch, the steady growth to accept in one holder (default 1MiB)",
                       [&](Text text) { inspect.tolerance_bytes = parse_size(text); }},
                      {"--baseline", "REPORT", "Show how each holder has changed since this earlier report of inspect",
                       [&](Text text) { target.settings.baselines.push_back(text); }},
                      {"--no-children", "", "Leave out the process's descendants",
                       [&](Text) { inspect.has_children = false; }}},
          .take_words = take_subject,
          .name = "inspect"};
}

Subcommand prepare_command() {
  return {.description = "Build the adapter for --torch into this installation, for nodes that have no compiler",
          .epilogue = "Examples:\n  memprobe prepare --torch /opt/venv",
          .name = "prepare"};
}

Subcommand manual_command(Invocation& target) {
  const auto take_kind = [&](const Words& kinds) {
    if (kinds.size() != 1) throw UsageError("manual takes one of man, bash, zsh, fish");
    target.operands = kinds;
  };
  return {.description = "Print the man page, or the completions for bash, zsh or fish",
          .epilogue = "Examples:\n  memprobe manual man\n  memprobe manual fish",
          .take_words = take_kind,
          .name = "manual"};
}

/// What follows each subcommand's options, and the common options that it takes.
void add_usage(Choice& choice) {
  const std::string reporting = "--format --json --output ";
  const std::string of_worker = reporting + "--device --torch --load --import --strict --jobs --timeout --max-memory ";
  const std::string of_allocators = of_worker + "--expect --ignore";
  const std::string of_calls = of_worker + "--sanitizer --seed --threads ";
  const std::string of_sweeps = of_calls + "--expect --ignore --sweep --shrink --keep --repro";
  const std::map<std::string, std::pair<std::string, std::string>> usages{
      {"align", {"", of_allocators}},
      {"leak", {"[OP ARG... [--then OP ARG...]...]", of_sweeps}},
      {"topk", {"", of_sweeps}},
      {"roialign", {"", of_sweeps}},
      {"pin", {"", of_allocators}},
      {"op", {"OP ARG... [--then OP ARG...]...", of_sweeps}},
      {"run", {"-- COMMAND...", reporting + "--device --sanitizer --seed --timeout --expect --ignore --strict"}},
      {"fit", {"-- COMMAND...", reporting + "--timeout --expect"}},
      {"hunt", {"[PATTERN...]", of_calls + "--ignore --keep"}},
      {"selftest", {"", of_calls}},
      {"inspect", {"PID|CORE", reporting + "--strict"}},
      {"check", {"[PLAN...]", of_calls + "--expect --ignore"}},
      {"ops", {"[PATTERN...]", reporting + "--device --torch --load --import"}},
      {"compare", {"REPORT...", reporting + "--strict"}},
      {"report", {"[FILE|PID]", reporting}},
      {"prepare", {"", "--torch"}},
      {"manual", {"man|bash|zsh|fish", "--output"}}};
  const auto& [operands, options] = usages.at(choice.command.name);
  choice.operands = operands;
  choice.common_names = split(trim(options), ' ');
}

}  // namespace

std::vector<Choice> subcommands(Invocation& target) {
  std::vector<Choice> choices;
  for (const Probe& probe : probes()) {
    auto [command, planner] = probe.use();
    add_file_options(probe.traits, target, command);
    choices.push_back({std::move(command), Action::probe, &probe, std::move(planner)});
  }
  choices.push_back({inspect_command(target), Action::inspect});
  choices.push_back({check_command(target), Action::check});
  choices.push_back({ops_command(target), Action::ops});
  choices.push_back({compare_command(target), Action::compare});
  choices.push_back({report_command(target), Action::report});
  choices.push_back({prepare_command(), Action::prepare});
  choices.push_back({manual_command(target), Action::manual});
  for (Choice& choice : choices) add_usage(choice);
  return choices;
}

}  // namespace memprobe
