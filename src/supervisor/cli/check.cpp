#include "supervisor/cli/check.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>

#include "common/base/errors.h"
#include "common/base/files.h"
#include "common/base/plan_text.h"
#include "supervisor/cli/command_line.h"
#include "supervisor/cli/suites.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxPlanCases = 1'000'000;

/// The options given to `check` hold for each line that does not give its own.
Words with_defaults(const Words& own, const Words& defaults) {
  const bool has_own_expectations = std::any_of(probes().begin(), probes().end(), [&](const Probe& probe) {
    return probe.traits.plants_faults && std::find(own.begin(), own.end(), probe.name) != own.end();
  });
  Words words;
  for (const std::string& option : defaults) {
    const std::string name = option.substr(0, option.find('='));
    const bool overridden = std::any_of(
        own.begin(), own.end(), [&](const std::string& word) { return word == name || word.starts_with(name + "="); });
    const bool adds_up = name == "--load" || name == "--import" || name == "--ignore";

    if ((adds_up || !overridden) && !(has_own_expectations && (name == "--ignore" || name == "--expect")))
      words.push_back(option);
  }
  words.insert(words.end(), own.begin(), own.end());
  return words;
}

Invocation parse_line(const Words& words, const Words& defaults) {
  auto parsed = parse_plan_line(with_defaults(words, defaults));
  auto* invocation = std::get_if<Invocation>(&parsed);
  if (invocation == nullptr || invocation->probe == nullptr || invocation->probe->traits.runs_program)
    throw UsageError("a plan holds only " + probe_names(&ProbeTraits::runs_program, false));
  if (!invocation->outputs[0].path.empty() || invocation->outputs.size() > 1 || !invocation->repro.empty() ||
      !invocation->settings.baselines.empty())
    throw UsageError("a plan gives one report, so --output, --repro and --baseline do not go on its lines");
  return std::move(*invocation);
}

std::string matches_nothing(const std::string& pattern) {
  return "--only " + quote(pattern) + " matches no probe and no case's id; --list shows the lines";
}

Result unmatched_result(const std::string& pattern) {
  return {.id = "check/cpu/only=" + pattern,
          .probe = "check",
          .device = "cpu",
          .title = "only " + pattern,
          .obstacle = Obstacle::failed,
          .reason = matches_nothing(pattern),
          .params = {{"only", pattern}},
          .reproduce = "memprobe check --list"};
}

template <typename Work>
auto at_place(const std::string& place, Work work) {
  try {
    return work();
  } catch (const UsageError& error) {
    throw UsageError(place + ": " + error.what());
  }
}

std::string plan_name(const std::string& path) { return path == "-" ? "stdin" : path; }

std::string read_plan(const std::string& path) {
  const auto bytes = read_input(path, kMaxPlanBytes + 1);
  if (!bytes) throw UsageError(with_errno("cannot read the plan " + quote(path), errno));
  return *bytes;
}

/// A library of the same name is another build of it, and the two could not be loaded together.
void add_libraries(const Settings& line, Settings& settings) {
  append(settings.imports, line.imports);
  for (const fs::path library : line.libraries) {
    const auto has_its_name = [&](const fs::path& other) { return other.filename() == library.filename(); };
    if (std::none_of(settings.libraries.begin(), settings.libraries.end(), has_its_name))
      settings.libraries.push_back(library);
  }
}

}  // namespace

void read_given_calls(Invocation& hunt) {
  for (const std::string& path : hunt.settings.plans) {
    bool has_call = false;
    for (const PlanLine& written : parse_plan(read_plan(path), plan_name(path))) {
      const std::string place = fmt::format("{}:{}", plan_name(path), written.number);
      const Invocation line = at_place(place, [&] { return parse_line(written.words, {}); });
      if (!line.probe->traits.sweeps) continue;
      has_call = true;
      add_libraries(line.settings, hunt.settings);
      hunt.take_plan_line([place, planner = line.planner](const Catalog& catalog, const Settings& settings) {
        return at_place(place, [&] { return planner(catalog, settings); });
      });
    }
    if (!has_call) throw UsageError("--from: " + quote(plan_name(path)) + " has no operator call in it");
  }
}

Checklist::Checklist(const Invocation& check) : check_(check) {
  const Words& defaults = check.common_words;
  const bool chose_device = std::any_of(defaults.begin(), defaults.end(),
                                        [](const std::string& word) { return word.starts_with("--device="); });
  if (check.operands.empty())
    add_plan("the suite", suite_plan(check.check.level.value_or(Level::standard),
                                     chose_device ? Words() : accelerator_types(check.settings)));
  for (const std::string& path : check.operands) add_plan(plan_name(path), read_plan(path));
  if (lines_.empty())
    throw UsageError(check.check.only.empty() ? "the plan has no command in it"
                                              : "--only matches no probe and no case's id; --list shows the suite");
}

void Checklist::add_plan(const std::string& name, const std::string& bytes) {
  for (const PlanLine& written : parse_plan(bytes, name)) {
    Line line{fmt::format("{}:{}", name, written.number), written.words};
    line.invocation = at_place(line.place, [&] { return parse_line(written.words, check_.common_words); });
    at_place(line.place, [&] { read_given_calls(line.invocation); });
    Settings& settings = line.invocation.settings;
    settings.may_install_torch = false;
    settings.torch_need = check_.check.requires_torch ? Need::required : Need::optional;
    settings.gpu_need = check_.settings.names_a_gpu ? Need::usual : Need::optional;
    if (!check_.check.required_devices.empty()) settings.gpu_need = Need::required;
    // Choosing and listing lines must not need a LibTorch, so they go by a count that binds no call.
    if (check_.check.list || !check_.check.only.empty()) {
      const std::size_t count = at_place(line.place, [&] { return count_cases(planner_of(line), settings); });
      if (count == 0) continue;
      add_to_total(count, line, listed_cases_);
    }
    lines_.push_back(std::move(line));
  }
}

void Checklist::add_to_total(std::size_t count, const Line& line, std::size_t& total) {
  total += std::max<std::size_t>(count, line.invocation.settings.sweep);
  if (total > kMaxPlanCases)
    throw UsageError(
        fmt::format("{}: the lines up to here give {} cases, and the limit is {}", line.place, total, kMaxPlanCases));
}

Planner Checklist::planner_of(const Line& line) const {
  return [this, &line](const Catalog& catalog, const Settings& settings) {
    std::vector<Case> cases = line.invocation.planner(catalog, settings);
    const std::string& probe = line.invocation.probe->name;
    const auto is_wanted = [&](const Case& planned) {
      const std::string id = case_id(probe, planned.label, settings.device_name());
      bool wanted = false;
      for (const std::string& glob : check_.check.only) {
        if (fnmatch(glob.c_str(), id.c_str(), 0) != 0 && fnmatch(glob.c_str(), probe.c_str(), 0) != 0) continue;
        matched_patterns_.insert(glob);
        wanted = true;
      }
      return wanted;
    };
    if (!check_.check.only.empty()) std::erase_if(cases, std::not_fn(is_wanted));
    return cases;
  };
}

std::string Checklist::as_plan() const {
  std::string plan;
  for (const Line& line : lines_) plan += shell_command(line.words) + "\n";
  return plan;
}

Words Checklist::unmatched_patterns() const {
  Words patterns = check_.check.only;
  std::erase_if(patterns, [&](const std::string& pattern) { return matched_patterns_.contains(pattern); });
  return patterns;
}

Words Checklist::warnings() const {
  Words warnings = unmatched_patterns();
  std::transform(warnings.begin(), warnings.end(), warnings.begin(), matches_nothing);
  return warnings;
}

Report Checklist::run(const Observer& observer) const {
  Session session(observer);
  std::vector<Result> requirements;
  if (check_.check.requires_torch) requirements.push_back(session.require_torch(check_.settings));
  for (const auto& [type, count] : check_.check.required_devices)
    requirements.push_back(at_place("--require", [&, &type = type, count = count] {
      return session.require_devices(type, count, check_.settings);
    }));
  // A mistake on a late line must not cost the results of the early ones.
  std::vector<Plan> plans;
  std::size_t total = 0;
  for (const Line& line : lines_) {
    plans.push_back(at_place(
        line.place, [&] { return session.plan(*line.invocation.probe, planner_of(line), line.invocation.settings); }));
    add_to_total(plans.back().case_count(), line, total);
  }
  for (Result& result : requirements) session.add(std::move(result));
  for (Plan& plan : plans) session.run(std::move(plan));
  for (const std::string& pattern : check_.settings.strict ? unmatched_patterns() : Words())
    session.add(unmatched_result(pattern));
  return session.finish().report;
}

}  // namespace memprobe
