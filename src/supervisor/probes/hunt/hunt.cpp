#include "supervisor/probes/hunt/hunt.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "common/base/errors.h"
#include "supervisor/explore/argument_guesses.h"
#include "supervisor/explore/equivalent_calls.h"
#include "supervisor/libtorch/back_ends.h"
#include "supervisor/probes/hunt/operator_search.h"
#include "supervisor/probes/op/operator_names.h"

namespace memprobe {
namespace {

constexpr std::uint64_t kDefaultCases = 500;

/// By operator. A chain belongs to its last.
using GivenCalls = std::map<std::string, std::vector<Program>>;

GivenCalls given_calls(const HuntOptions& options, const Catalog& catalog, const Settings& settings) {
  GivenCalls given;
  for (const Planner& line : options.given) {
    for (const Case& planned : line(catalog, settings)) {
      if (const Program* program = program_of(planned.work))
        given[program->calls.back().schema.name].push_back(*program);
      const auto* trouble = std::get_if<Trouble>(&planned.work);
      if (trouble != nullptr && trouble->obstacle != Obstacle::misuse && trouble->obstacle != Obstacle::not_applicable)
        throw CannotCheck(*trouble);
    }
  }
  return given;
}

/// With no pattern and no library, a plan's operators count too, whatever their namespace.
Words patterns_of(const HuntOptions& options, const GivenCalls& given, const Settings& settings) {
  if (!options.patterns.empty() || !settings.libraries.empty() || !settings.imports.empty() || settings.on_back_end())
    return options.patterns;
  Words patterns{"aten::*"};
  for (const auto& [name, calls] : given) {
    if (!name.starts_with("aten::")) patterns.push_back(name);
  }
  return patterns;
}

bool has_kernel(const Words& backends, const Settings& settings) {
  return std::any_of(backends.begin(), backends.end(), [&](const std::string& backend) {
    return backend.ends_with(dispatch_key_of(settings.device_type())) || backend.starts_with("Composite") ||
           backend == "Autograd";
  });
}

std::optional<Trouble> obstacle_to_hunt(const OperatorUnderTest& tested, const Settings& settings) {
  const Schema& schema = tested.listed.schema;
  if (const std::string reason = reason_to_leave_out(schema); !reason.empty())
    return Trouble{Obstacle::not_applicable, "left out, since " + reason};
  if (!tested.given.empty()) return std::nullopt;
  if (!has_kernel(tested.listed.backends, settings) && settings.on_back_end())
    return Trouble{Obstacle::not_on_device,
                   "the back end has no kernel for it, so it is missing or falls back to the CPU"};
  if (!has_kernel(tested.listed.backends, settings))
    return Trouble{Obstacle::unsupported,
                   fmt::format("it has no native kernel for the {}", settings.gpu ? "GPU" : "CPU")};
  const auto unwritable = std::find_if_not(schema.arguments.begin(), schema.arguments.end(), can_be_guessed);
  if (unwritable == schema.arguments.end()) return std::nullopt;
  return Trouble{
      Obstacle::cannot_call,
      fmt::format("its argument {} has the type {}, which only another operator can make; give a chain with --from",
                  quote(unwritable->name), unwritable->type)};
}

CaseLabel operator_label(const std::string& name, const HuntOptions& options, const Settings& settings) {
  CaseLabel label{.name = name, .title = name, .params = {{"op", name}}};
  label.words = {name.find('.') == std::string::npos ? name + ".default" : name};
  if (options.cases) label.words.insert(label.words.end(), {"--cases", std::to_string(*options.cases)});
  for (const std::string& plan : settings.plans) label.words.insert(label.words.end(), {"--from", plan});
  for (const std::string& kept : settings.keep) label.words.insert(label.words.end(), {"--keep", kept});
  return label;
}

OperatorUnderTest operator_under_test(const ListedOperator& listed, const GivenCalls& given, const Catalog& catalog) {
  const auto calls_of = [&](const std::string& name) {
    return given.contains(name) ? given.at(name) : std::vector<Program>();
  };
  OperatorUnderTest tested{listed, functional_overload(listed.schema, overloads_of(listed.schema.name, catalog)),
                           calls_of(listed.schema.name)};
  if (tested.functional) tested.given_functional = calls_of(tested.functional->name);
  return tested;
}

std::vector<Case> plan_searches(const HuntOptions& options, const Catalog& catalog, const Settings& settings) {
  const auto clock = std::make_shared<HuntClock>(options.minutes);
  const GivenCalls given = given_calls(options, catalog, settings);
  std::vector<OperatorUnderTest> operators;
  std::vector<Schema> schemas;
  for (const ListedOperator& listed : choose_operators(patterns_of(options, given, settings), catalog, settings)) {
    operators.push_back(operator_under_test(listed, given, catalog));
    schemas.push_back(listed.schema);
  }
  require_arguments(settings.keep, schemas);
  // Each shard gets its part of those that can be hunted, and the user's own calls run before the time can run out.
  std::stable_partition(operators.begin(), operators.end(),
                        [](const OperatorUnderTest& one) { return !one.given.empty(); });
  std::stable_partition(operators.begin(), operators.end(),
                        [&](const OperatorUnderTest& one) { return !obstacle_to_hunt(one, settings); });

  const std::uint64_t most_cases = options.cases.value_or(options.minutes ? UINT64_MAX : kDefaultCases);
  std::vector<Case> cases;
  for (std::size_t i = options.shard; i < operators.size(); i += options.shards) {
    const CaseLabel label = operator_label(operators[i].listed.schema.name, options, settings);
    const auto obstacle = obstacle_to_hunt(operators[i], settings);
    Case& planned = cases.emplace_back(Case{label, obstacle.value_or(Trouble{}), {}, {.origin = Origin::variation}});
    if (obstacle) continue;
    clock->add_operator();
    planned.family.search = [=, tested = std::move(operators[i]), &settings](std::size_t lanes) {
      return search_operator(tested, label, {most_cases, clock->take_share(lanes), clock->end()}, settings);
    };
  }
  if (cases.empty())
    throw UsageError(fmt::format("--shard leaves this part empty, as there {} only {}",
                                 operators.size() == 1 ? "is" : "are", counted(operators.size(), "operator")));
  return cases;
}

}  // namespace

std::vector<Case> plan_hunt(const HuntOptions& options, const Catalog& catalog, const Settings& settings) {
  try {
    return plan_searches(options, catalog, settings);
  } catch (const CannotCheck& error) {
    const std::string name = options.patterns.empty() ? "*" : join(options.patterns, ",");
    return {{{.name = name, .title = name, .words = options.patterns, .params = {{"op", name}}}, error.trouble()}};
  }
}

}  // namespace memprobe
