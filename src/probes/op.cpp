#include "probes/op.h"

#include <fmt/format.h>

#include "core/errors.h"
#include "core/tensor_data.h"
#include "probes/call_edits.h"
#include "probes/exemptions.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxSuggestions = 6;

/// The overloads of the name if it has any; else the names that look like it, in any namespace.
Words suggestions_for(const std::string& name, const Words& known) {
  const auto without_overload = [](const std::string& full) { return full.substr(0, full.find('.')); };
  const auto bare = [&](const std::string& full) { return without_overload(full.substr(full.rfind(':') + 1)); };
  Words overloads;
  Words bare_names;
  for (const std::string& other : known) {
    if (without_overload(other) == without_overload(name)) overloads.push_back(other);
    bare_names.push_back(bare(other));
  }
  std::sort(overloads.begin(), overloads.end());
  if (!overloads.empty()) return overloads;

  Words found;
  for (const std::string& match : near_matches(bare(name), bare_names, kMaxSuggestions)) {
    Words full;
    for (std::size_t i = 0; i < known.size(); ++i) {
      if (bare_names[i] == match) full.push_back(known[i]);
    }
    std::sort(full.begin(), full.end());
    found.insert(found.end(), full.begin(), full.begin() + std::min<std::ptrdiff_t>(std::ssize(full), 3));
  }
  found.resize(std::min(found.size(), kMaxSuggestions));
  return found;
}

Case with_family(const std::vector<Call>& calls, const CaseMaker& make) {
  Case planned = make(calls);
  planned.vary = [calls, make](Random& random) { return with_family(varied_calls(calls, random), make); };
  planned.smaller = [calls, make] {
    std::vector<Case> cases;
    for (const auto& smaller : smaller_calls(calls)) cases.push_back(with_family(smaller, make));
    return cases;
  };
  return planned;
}

Case describe_words(const std::string& probe, Words words) {
  Case planned{.probe = probe, .title = join(words, " ")};
  planned.params = {{"op", words.at(0)}, {"args", Words(words.begin() + 1, words.end())}};
  planned.words = std::move(words);
  return planned;
}

/// An `error` for calls that could not be bound.
Case unrunnable_steps(const std::string& probe, const Steps& steps, const std::string& reason) {
  Words words;
  for (const Words& step : steps) {
    if (!words.empty()) words.emplace_back("--then");
    words.push_back(canonical_operator_name(step.at(0)));
    words.insert(words.end(), step.begin() + 1, step.end());
  }
  Case planned = describe_words(probe, words);
  planned.work = Unrunnable{Status::error, reason};
  return planned;
}

}  // namespace

Schema find_schema(const Catalog& catalog, const std::string& name) {
  const Description description = catalog(name);
  if (description.schema) return *description.schema;
  std::string message = "there is no operator " + quote(name);
  if (const Words near = suggestions_for(name, description.known_names); !near.empty())
    message += "; did you mean " + join(near, ", ") + "?";
  if (!name.starts_with("aten::")) {
    message +=
        "\n  a custom operator needs --load with its shared library; one written in Python or Triton is out of reach";
  }
  throw UsageError(message);
}

OperatorRequest operator_request(std::vector<Call> calls, const Settings& settings) {
  auto may_be_unset = outputs_unset_by_design(calls);
  return {.program = {std::move(calls), settings.seed, settings.max_memory_bytes},
          .may_be_unset = std::move(may_be_unset)};
}

Work preset_work(const std::function<Work()>& make) {
  try {
    return make();
  } catch (const CannotCheck& error) {
    return Unrunnable{Status::error, error.what()};
  } catch (const UsageError& error) {
    return Unrunnable{Status::error, error.what()};
  }
}

Case describe_calls(const std::string& probe, const std::vector<Call>& calls) {
  Case planned = describe_words(probe, format_calls(calls));
  planned.memory_bytes = storage_bytes(calls);
  return planned;
}

Case plan_steps(const std::string& probe, const Steps& steps, const Catalog& catalog, const NpyReader& read_npy,
                const CaseMaker& make) {
  try {
    std::vector<Call> calls;
    for (const Words& step : steps) {
      calls.push_back(bind_call(find_schema(catalog, canonical_operator_name(step.at(0))),
                                {step.begin() + 1, step.end()}, calls, read_npy));
    }
    return with_family(calls, make);
  } catch (const CannotCheck& error) {
    return unrunnable_steps(probe, steps, error.what());
  }
}

Case plan_op(const Steps& steps, const Catalog& catalog, const NpyReader& read_npy, const Settings& settings) {
  return plan_steps("op", steps, catalog, read_npy, [settings](const std::vector<Call>& calls) {
    Case planned = describe_calls("op", calls);
    planned.work = operator_request(calls, settings);
    return planned;
  });
}

}  // namespace memprobe
