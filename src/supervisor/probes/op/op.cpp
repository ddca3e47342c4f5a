#include "supervisor/probes/op/op.h"

#include <fmt/format.h>

#include "common/base/errors.h"
#include "common/tensor/tensor_data.h"
#include "supervisor/explore/call_edits.h"
#include "supervisor/explore/equivalent_calls.h"
#include "supervisor/explore/tensor_edits.h"
#include "supervisor/libtorch/tensor_files.h"
#include "supervisor/probes/op/exemptions.h"
#include "supervisor/probes/op/operator_names.h"

namespace memprobe {
namespace {

Case with_family(const std::vector<Call>& calls, const CaseMaker& make, const Words& kept) {
  Case planned = make(calls);
  planned.family.vary = [calls, make, &kept](Random& random) {
    return with_family(with_kept(varied_calls(calls, random), calls, kept), make, kept);
  };
  planned.family.smaller = [calls, make, &kept] {
    std::vector<Case> cases;
    for (const auto& smaller : smaller_calls(calls))
      cases.push_back(with_family(with_kept(smaller, calls, kept), make, kept));
    return cases;
  };
  return planned;
}

Call bind_with_files(const Schema& schema, const Words& words, const std::vector<Call>& earlier,
                     const Settings& settings) {
  return bind_call(schema, words, earlier,
                   [&](const std::string& text) { return read_tensor_file(text, settings.torches); });
}

void describe_checks(CallChecks checks, CaseLabel& label) {
  for (const auto& [name, wanted] : {std::pair{"backward", checks.backward}, {"equivalent", checks.equivalent}}) {
    if (!wanted) continue;
    label.words.push_back(std::string("--") + name);
    label.title += " " + label.words.back();
    label.params[name] = true;
  }
}

void compare_with_the_cpu(OperatorRequest& request, Words& notes) {
  const std::vector<Call>& calls = request.program.calls;
  request.may_differ = outputs_left_to_the_device(calls);
  request.follow_ties = outputs_that_follow_ties(calls);
  std::string exemption = reason_to_differ_by_device(calls);
  if (exemption.empty() && request.program.backward && !request.may_differ.empty())
    exemption = "its gradient follows an output that each device may choose";
  if (!exemption.empty()) return notes.push_back("it was not compared with the CPU, since " + exemption);
  if (!request.may_differ.empty())
    notes.emplace_back("what it keeps for the device's own backward pass was not compared with the CPU");
  for (const Slot& slot : slots_of(request.on_cpu.emplace(request.program).calls)) {
    if (base_type(slot.parameter->type) == "Device" && slot.value->kind == Value::Kind::string)
      slot.value->text = "cpu";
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
  std::string message = "there is no operator " + quote(name) + operators_like(name, description.known_names);
  if (!description.idle_libraries.empty()) {
    message += "\n  " + no_operator_in(description.idle_libraries);
  } else if (!name.starts_with("aten::")) {
    message +=
        "\n  a custom operator needs --load with its shared library, or --import; one written in Python or Triton is "
        "out of reach";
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

Case plan_steps(const Steps& steps, const Catalog& catalog, const Settings& settings, const CaseMaker& make) {
  try {
    std::vector<Call> calls;
    Words notes;
    for (const Words& step : steps) {
      const std::string name = canonical_operator_name(step.at(0));
      const Schema schema = find_schema(catalog, name);
      notes.push_back(check_meant_for_libtorch(step[0], catalog(name)));
      calls.push_back(bind_with_files(schema, {step.begin() + 1, step.end()}, calls, settings));
    }
    Case planned = with_family(calls, make, settings.keep);
    std::remove_copy(notes.begin(), notes.end(), std::back_inserter(planned.label.notes), "");
    return planned;
  } catch (const CannotCheck& error) {
    return unrunnable_steps(steps, error.trouble());
  }
}

Program plain_program(Program program, const std::optional<Schema>& functional) {
  if (functional) program.calls.back() = without_outs(program.calls.back(), *functional);
  program.plain = true;
  return program;
}

Case call_case(const std::vector<Call>& calls, CallChecks checks, const std::optional<Schema>& functional,
               const Settings& settings) {
  Case planned = describe_calls(calls);
  describe_checks(checks, planned.label);
  OperatorRequest request = operator_request(calls, settings);
  request.program.backward = checks.backward;
  const std::string exemption = checks.equivalent ? reason_to_differ(calls) : "";
  if (!exemption.empty()) {
    planned.label.notes.push_back("it was not compared with the plain call, since " + exemption);
  } else if (checks.equivalent) {
    request.plain = plain_program(request.program, functional);
  }
  if (settings.on_back_end()) compare_with_the_cpu(request, planned.label.notes);
  planned.work = std::move(request);
  return planned;
}

std::vector<Case> plan_op(const OpOptions& options, const Catalog& catalog, const Settings& settings) {
  const auto make = [checks = options.checks, catalog, &settings](const std::vector<Call>& calls) {
    const Schema& last = calls.back().schema;
    const bool has_outs =
        checks.equivalent && std::any_of(last.arguments.begin(), last.arguments.end(), is_out_argument);
    return call_case(calls, checks,
                     has_outs ? functional_overload(last, overloads_of(last.name, catalog)) : std::nullopt, settings);
  };
  Case planned = plan_steps(options.steps, catalog, settings, make);
  if (program_of(planned.work) == nullptr) describe_checks(options.checks, planned.label);
  return {planned};
}

}  // namespace memprobe
