#include "supervisor/probes/run/run.h"

#include <fmt/format.h>

#include "common/base/errors.h"
#include "common/base/names.h"
#include "common/base/numbers.h"
#include "supervisor/process/installation.h"
#include "supervisor/verdict/secrets.h"

namespace memprobe {
namespace {

Words scope_names() { return {"tensors", "extensions", "all"}; }
Words pytest_modes() { return {"faults", "memory"}; }
Words side_names() { return {"end", "start", "random", "both"}; }

/// For an id that is the same in every checkout: a path under the working folder becomes relative, and any other
/// absolute one keeps only its last name.
Words without_folders(Words command) {
  std::error_code ignored;
  const std::string here = fs::current_path(ignored).string() + "/";
  for (std::string& word : command) {
    if (here.size() > 2) word = replaced(word, here, "");
    const std::size_t start = word.starts_with('-') ? word.find('=') + 1 : 0;
    if (word.compare(start, 1, "/") == 0) word.erase(start, word.find_last_of('/', word.size() - 2) + 1 - start);
  }
  return command;
}

/// The entry of CUDA_VISIBLE_DEVICES that leaves a program only this one of the GPUs that it sees now.
std::string visible_name(int gpu) {
  const Words visible = split(environment_variable("CUDA_VISIBLE_DEVICES"), ',');
  const auto position = static_cast<std::size_t>(gpu);
  return position < visible.size() && !visible[position].empty() ? visible[position] : std::to_string(gpu);
}

void choose_device(const Settings& settings, ProgramRequest& request) {
  request.device = settings.on_back_end() ? settings.devices[0] : settings.device_type();
  if (settings.on_nvidia() && settings.devices[0] != "cuda") request.visible_gpu = visible_name(settings.gpu.value());
}

std::string counting_option(const ProgramOptions& options) {
  return options.peak ? "--peak" : (options.leaks ? "--leaks" : "--pytest memory");
}

/// The same command's, or else the only one.
std::shared_ptr<const Peak> baseline_peak_for(const CaseLabel& label, const ProgramOptions& options,
                                              const Settings& settings) {
  const std::string end_of_id = case_id("", label, "").substr(1);
  for (const auto& [id, peak] : settings.baseline_peaks) {
    if (id.ends_with(end_of_id) || settings.baseline_peaks.size() == 1) return peak;
  }
  if (!settings.baseline_peaks.empty()) throw UsageError("the baseline has several peaks, and none is of this command");
  if (!settings.baselines.empty() && !options.leaks)
    throw UsageError(std::string("the baseline has no peak") + (settings.gpu ? " on a GPU" : "") +
                     "; write one with run --peak --format json");
  return nullptr;
}

void plan_peak(const RunOptions& options, const Settings& settings, CaseLabel& label, ProgramRequest& request) {
  label.words.insert(label.words.begin(), "--peak");
  label.params["peak"] = true;
  request.budget_bytes = options.budget_bytes;
  if (options.budget_bytes) {
    label.words.insert(label.words.end(), {"--budget", format_size(static_cast<std::uint64_t>(*options.budget_bytes))});
    label.params["budget_bytes"] = *options.budget_bytes;
  }
  request.job_budget_bytes = options.job_budget_bytes;
  if (options.job_budget_bytes) {
    label.words.insert(label.words.end(),
                       {"--job-budget", format_size(static_cast<std::uint64_t>(*options.job_budget_bytes))});
    label.params["job_budget_bytes"] = *options.job_budget_bytes;
  }
  request.baseline_peak = baseline_peak_for(label, request.options, settings);
  request.baseline_lacks_peak = !settings.baselines.empty() && !request.baseline_peak;
  for (const std::string& path : settings.baselines) label.words.insert(label.words.end(), {"--baseline", path});
  if (request.options.leaks) return;
  if (options.tolerance_bytes && !request.baseline_peak)
    throw UsageError("--tolerance needs --leaks, or --peak with --baseline");
  request.peak_tolerance_bytes = options.tolerance_bytes;
}

void refuse_beside_device(const RunOptions& options, const Settings& settings) {
  if (settings.on_back_end() && !options.guard.leaks && !options.guard.peak)
    throw UsageError("--device " + settings.back_end +
                     " needs --leaks or --peak. Without --device, run guards the host's side of a back end");
  if (options.for_pytest) throw UsageError("the pytest plugin watches host memory, so it cannot go with --device cuda");
  if (!options.guard_option.empty())
    throw UsageError(
        options.guard_option + " is for host memory, which --device cuda does not watch; make two runs" +
        (options.guard.unset ? ". On a GPU, --sanitizer compute-sanitizer:initcheck finds unset memory" : ""));
  if (options.every_seconds && !options.guard.counts())
    throw UsageError("--every cannot go with compute-sanitizer, which vouches for a program only at its end");
  if (settings.records) throw UsageError("--record needs no --device: it writes down the calls on every device");
  if (options.guard.counts() && settings.sanitizer != Sanitizer::automatic)
    throw UsageError(counting_option(options.guard) +
                     " runs the program on its own allocator, so it cannot go with --sanitizer; make two runs");
}

void add_own_packages(const std::string& text, Words& packages) {
  for (const std::string& name : split(text, ',')) {
    if (name.empty() || name.find_first_of("/.- ") != std::string::npos)
      throw UsageError(quote(name) +
                       " is not the name that imports a top-level package, such as transformers or sklearn");
    packages.push_back(name);
  }
}

}  // namespace

Subcommand run_command(RunOptions& options) {
  ProgramOptions& guard = options.guard;
  const auto take_command = [&](const Words& command) {
    if (command.empty()) throw UsageError("run needs a command, such as: memprobe run -- python train.py");
    if (guard.counts() && !options.guard_option.empty())
      throw UsageError(counting_option(guard) + " runs the program on its own allocator, so it cannot go with " +
                       options.guard_option + "; make two runs");
    if (options.for_pytest && (guard.leaks || guard.peak))
      throw UsageError("--pytest cannot go with " + counting_option(guard));
    if (options.tolerance_bytes && !guard.leaks && !guard.peak)
      throw UsageError("--tolerance needs --leaks, or --peak with --baseline");
    if (options.budget_bytes && !guard.peak) throw UsageError("--budget needs --peak");
    if (options.job_budget_bytes && !guard.peak) throw UsageError("--job-budget needs --peak");
    options.command = command;
  };
  return {
      .description = "Find memory faults, leaks or the peak of a whole program, unmodified",
      .epilogue =
          "-- COMMAND... is any command whose processes load PyTorch. The text report goes to stderr.\n\n"
          "Examples:\n  memprobe run -- python train.py\n  memprobe run --leaks --timeout 600 -- python train.py\n  "
          "memprobe run --peak --budget 8GiB -- python train.py\n  "
          "memprobe run --device cuda -- python train.py\n  "
          "memprobe run --format junit --output memory.xml -- pytest "
          "tests/",
      .options =
          {{"--guard", "WHAT",
            "tensors; extensions (default): also what native code outside Python and LibTorch allocates; all: "
            "LibTorch's scratch too",
            [&](Text text) {
              guard.scope = static_cast<GuardScope>(parse_choice(text, scope_names()));
              options.guard_option = "--guard";
            },
            scope_names()},
           {"--side", "SIDE",
            "Which end of each block lies against a closed page: end (default), start, random, or both, in two runs",
            [&](Text text) {
              guard.side = static_cast<Side>(parse_choice(text, side_names()));
              options.guard_option = "--side";
            },
            side_names()},
           {"--overhead", "PERCENT",
            "The share of the time that guard pages may take. Each new site and size gets them, and a busy one for "
            "some of its blocks",
            [&](Text text) {
              guard.overhead_percent =
                  parse_positive_real(text.ends_with('%') ? text.substr(0, text.size() - 1) : text);
              if (guard.overhead_percent > 100) throw UsageError("a share of the time is at most 100");
              options.guard_option = "--overhead";
            }},
           {"--unset", "", "Also find results that depend on tensor memory that was never written; this is slow",
            [&](Text) {
              guard.unset = true;
              options.guard_option = "--unset";
            }},
           {"--leaks", "",
            "In place of guarding blocks, tell whether memory grows, and why: a leak, a cache or fragmentation",
            [&](Text) { guard.leaks = true; }},
           {"--peak", "", "In place of guarding blocks, tell what was live at the highest moment, by line and by role",
            [&](Text) { guard.peak = true; }},
           {"--budget", "SIZE", "With --peak, fail if a process has more live bytes than this, imports included",
            [&](Text text) { options.budget_bytes = parse_size(text); }},
           {"--job-budget", "SIZE",
            "With --peak, fail if all processes together take more than this, as a container counts it",
            [&](Text text) { options.job_budget_bytes = parse_size(text); }},
           {"--source", "PACKAGE",
            "Take this installed package, by the name that imports it, as your own code; may repeat",
            [&](Text text) { add_own_packages(text, options.own_packages); }},
           {"--every", "TIME", "Rewrite --output with the verdict so far at this interval, while the program runs",
            [&](Text text) { options.every_seconds = parse_seconds(text); }},
           {"--pytest", "MODE",
            "What the pytest plugin starts itself with, faults or memory: the tests tell their findings, and pytest's "
            "exit code is kept",
            [&](Text text) {
              guard.counts_tests = pytest_modes().at(parse_choice(text, pytest_modes())) == "memory";
              options.for_pytest = true;
            },
            pytest_modes()},
           {"--tolerance", "SIZE",
            "With --leaks, the steady growth to accept in a process over the whole run (default 2MiB); with --peak "
            "alone, the rise over the --baseline (default 5%)",
            [&](Text text) { options.tolerance_bytes = parse_size(text); }}},
      .take_command = take_command};
}

CaseLabel label_of_command(const Words& command) {
  const Words shown = without_secrets(command);
  return {.name = shell_command(without_folders(shown)),
          .title = shell_command(shown),
          .command = shown,
          .params = {{"command", shown}}};
}

std::vector<Case> plan_run(const RunOptions& options, const Catalog& /*catalog*/, const Settings& settings) {
  if (options.every_seconds && !settings.rewrites_output)
    throw UsageError("--every needs --output with a regular file, which it rewrites");
  ProgramOptions guard = options.guard;
  if (settings.writes_profile && !guard.peak && !guard.leaks)
    throw UsageError("--format pprof needs --peak or --leaks");
  guard.seed = settings.seed;
  guard.records = settings.records;
  if (guard.records && guard.counts())
    throw UsageError(counting_option(guard) + " would count what --record keeps; make two runs");
  guard.on_gpu = settings.gpu.has_value();
  guard.tool = settings.tool;
  if (guard.on_gpu) refuse_beside_device(options, settings);
  const std::string scope = scope_names().at(static_cast<std::size_t>(guard.scope));
  const std::string side = side_names().at(static_cast<std::size_t>(guard.side));
  CaseLabel label = label_of_command(options.command);
  const Words shown = label.command;
  label.params.update({{"guard", scope}, {"side", side}, {"unset", guard.unset}});
  if (guard.scope != GuardScope::extensions) label.words.insert(label.words.end(), {"--guard", scope});
  if (guard.side != Side::end) label.words.insert(label.words.end(), {"--side", side});
  if (guard.side == Side::random) label.words.insert(label.words.end(), {"--seed", std::to_string(guard.seed)});
  if (guard.unset) label.words.emplace_back("--unset");
  if (guard.overhead_percent != 0) {
    label.words.insert(label.words.end(), {"--overhead", fmt::format("{}", guard.overhead_percent)});
    label.params["overhead_percent"] = guard.overhead_percent;
  }
  ProgramRequest request{options.command, guard, settings.timeout_seconds, settings.data_on_stdout};
  request.every_seconds = options.every_seconds;
  request.own_packages = options.own_packages;
  request.saves_news = settings.rewrites_output;
  request.options.tolerance_bytes = options.tolerance_bytes.value_or(request.options.tolerance_bytes);
  choose_device(settings, request);
  if (guard.under_sanitizer()) label.params = {{"command", shown}, {"tool", name_of(guard.tool)}};
  if (guard.counts()) {
    label.name = (guard.peak ? "peak," : (guard.leaks ? "leaks," : "tests,")) + label.name;
    label.params = {{"command", shown}};
  }
  if (options.for_pytest) {
    label.params["pytest"] = pytest_modes().at(guard.counts_tests ? 1 : 0);
    label.words.insert(label.words.end(), {"--pytest", pytest_modes().at(guard.counts_tests ? 1 : 0)});
  }
  if (guard.leaks) {
    label.words = {"--leaks"};
    label.params.update({{"leaks", true}, {"tolerance_bytes", request.options.tolerance_bytes}});
  }
  if (guard.peak) plan_peak(options, settings, label, request);
  for (const std::string& package : options.own_packages) label.words.insert(label.words.end(), {"--source", package});
  if (options.tolerance_bytes)
    label.words.insert(label.words.end(),
                       {"--tolerance", format_size(static_cast<std::uint64_t>(request.options.tolerance_bytes))});
  return {{.label = label, .work = request, .rules = {.lists_every_fault = true}}};
}

}  // namespace memprobe
