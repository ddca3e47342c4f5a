#include "supervisor/probes/op/op.h"

#include <fmt/format.h>

#include "common/base/errors.h"
#include "common/base/files.h"
#include "common/tensor/npy.h"
#include "common/tensor/tensor_data.h"
#include "supervisor/explore/call_edits.h"
#include "supervisor/probes/op/exemptions.h"
#include "supervisor/process/installation.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxSuggestions = 6;

std::string without_overload(const std::string& name) { return name.substr(0, name.find('.')); }
std::string bare_name(const std::string& name) { return without_overload(name.substr(name.rfind(':') + 1)); }

/// The overloads of the name if it has any; else the names that look like it, in any namespace.
Words suggestions_for(const std::string& name, const Words& known) {
  Words overloads;
  Words bare_names;
  for (const std::string& other : known) {
    if (without_overload(other) == without_overload(name)) overloads.push_back(other);
    bare_names.push_back(bare_name(other));
  }
  std::sort(overloads.begin(), overloads.end());
  if (!overloads.empty()) return overloads;

  Words found;
  for (const std::string& match : near_matches(bare_name(name), bare_names, kMaxSuggestions)) {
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
  planned.family.vary = [calls, make](Random& random) { return with_family(varied_calls(calls, random), make); };
  planned.family.smaller = [calls, make] {
    std::vector<Case> cases;
    for (const auto& smaller : smaller_calls(calls)) cases.push_back(with_family(smaller, make));
    return cases;
  };
  return planned;
}

TensorSpec read_npy(const std::string& path) {
  try {
    return parse_npy(absolute_path(path), map_file(path).text());
  } catch (const CannotCheck& error) {
    throw UsageError(error.what());
  }
}

Case describe_words(Words words) {
  Case planned{{.title = join(words, " ")}};
  planned.label.params = {{"op", words.at(0)}, {"args", Words(words.begin() + 1, words.end())}};
  planned.label.words = std::move(words);
  return planned;
}

/// The case for calls that could not be bound.
Case unrunnable_steps(const Steps& steps, const Trouble& trouble) {
  Words words;
  for (const Words& step : steps) {
    if (!words.empty()) words.emplace_back("--then");
    words.push_back(canonical_operator_name(step.at(0)));
    words.insert(words.end(), step.begin() + 1, step.end());
  }
  Case planned = describe_words(words);
  planned.work = trouble;
  return planned;
}

std::string no_operator_in(const Words& libraries) {
  Words quoted;
  for (const std::string& library : libraries) quoted.push_back(quote(library));
  return fmt::format(
      "{} {} no operator: memprobe can call only what TORCH_LIBRARY registers, and not a function that is "
      "bound with pybind11",
      join(quoted, " and "), libraries.size() == 1 ? "registers" : "register");
}

/// A bare name means `aten::`, but next to `--load` it is more likely meant for the user's own library. Returns a note
/// for the case, which may be empty.
std::string check_meant_for_libtorch(const std::string& written, const Description& description) {
  const std::string name = canonical_operator_name(written);
  const bool bare =
      name.starts_with("aten::") && !written.starts_with("aten::") && written.find("aten.") == std::string::npos;
  const bool idle = !description.idle_libraries.empty();
  if (!bare) return idle ? no_operator_in(description.idle_libraries) : "";
  if (idle)
    throw CannotCheck(fmt::format("{}. To check LibTorch's own operator, write {}",
                                  no_operator_in(description.idle_libraries), name));
  for (const std::string& own : description.user_operators) {
    if (bare_name(own) == bare_name(name))
      throw UsageError(fmt::format("{} may mean {} or {}; write the one that you want", quote(written), own, name));
  }
  return description.user_operators.empty()
             ? ""
             : fmt::format("{} means LibTorch's own {}: no --load library defines that name", quote(written), name);
}

}  // namespace

Schema find_schema(const Catalog& catalog, const std::string& name) {
  const Description description = catalog(name);
  if (description.schema) return *description.schema;
  std::string message = "there is no operator " + quote(name);
  if (const Words near = suggestions_for(name, description.known_names); !near.empty())
    message += "; did you mean " + join(near, ", ") + "?";
  if (!description.idle_libraries.empty()) {
    message += "\n  " + no_operator_in(description.idle_libraries);
  } else if (!name.starts_with("aten::")) {
    message +=
        "\n  a custom operator needs --load with its shared library; one written in Python or Triton is out of reach";
  }
  throw UsageError(message);
}

Call call_by_names(const Schema& schema, const std::map<std::string, Value>& values) {
  Call call{schema, {}};
  for (const Parameter& parameter : schema.arguments) {
    const auto value = values.find(parameter.name);
    if (value == values.end() && !parameter.has_default)
      throw CannotCheck("this version of the operator has an argument that memprobe does not know: " + schema.text);
    call.values.push_back(value == values.end() ? Value{} : value->second);
  }
  return call;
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
    return error.trouble();
  } catch (const UsageError& error) {
    return Trouble{Obstacle::cannot_call, error.what()};
  }
}

Case describe_calls(const std::vector<Call>& calls) {
  Case planned = describe_words(format_calls(calls));
  planned.launch.memory_bytes = storage_bytes(calls);
  return planned;
}

Case plan_steps(const Steps& steps, const Catalog& catalog, const CaseMaker& make) {
  try {
    std::vector<Call> calls;
    Words notes;
    for (const Words& step : steps) {
      const std::string name = canonical_operator_name(step.at(0));
      const Schema schema = find_schema(catalog, name);
      notes.push_back(check_meant_for_libtorch(step[0], catalog(name)));
      calls.push_back(bind_call(schema, {step.begin() + 1, step.end()}, calls, read_npy));
    }
    Case planned = with_family(calls, make);
    std::remove_copy(notes.begin(), notes.end(), std::back_inserter(planned.label.notes), "");
    return planned;
  } catch (const CannotCheck& error) {
    return unrunnable_steps(steps, error.trouble());
  }
}

std::vector<Case> plan_op(const OpOptions& options, const Catalog& catalog, const Settings& settings) {
  return {plan_steps(options.steps, catalog, [&settings](const std::vector<Call>& calls) {
    Case planned = describe_calls(calls);
    planned.work = operator_request(calls, settings);
    return planned;
  })};
}

}  // namespace memprobe
