#pragma once

#include <functional>
#include <map>

#include "common/tensor/bind.h"
#include "supervisor/probes/subcommand.h"
#include "supervisor/verdict/case.h"

namespace memprobe {

/// What to do besides making the calls.
struct CallChecks {
  bool backward = false;
  bool equivalent = false;  ///< compare with the plain program
};

struct OpOptions {
  Steps steps;
  CallChecks checks;
};

/// Makes a probe's case of some calls.
using CaseMaker = std::function<Case(const std::vector<Call>&)>;

/// Throws a UsageError with near matches when the operator is unknown.
Schema find_schema(const Catalog& catalog, const std::string& name);

/// The call that gives each of the schema's arguments the value of that name. Throws CannotCheck when one is missing.
Call call_by_names(const Schema& schema, const std::map<std::string, Value>& values);

/// A request to run the calls under every detector.
OperatorRequest operator_request(std::vector<Call> calls, const Settings& settings);

/// Runs `make` for a preset. A missing LibTorch or operator becomes the case's error.
Work preset_work(const std::function<Work()>& make);

/// The case for the user's own calls, with the means to sweep and shrink it. Throws UsageError.
Case plan_steps(const Steps& steps, const Catalog& catalog, const Settings& settings, const CaseMaker& make);

/// What `op` and `leak OP` share: title, words, params and size.
Case describe_calls(const std::vector<Call>& calls);

/// The same on contiguous inputs. `functional` takes the place of a last call with `out=`.
Program plain_program(Program program, const std::optional<Schema>& functional);

/// A case of `op`.
Case call_case(const std::vector<Call>& calls, CallChecks checks, const std::optional<Schema>& functional,
               const Settings& settings);

Subcommand op_command(OpOptions& op);

std::vector<Case> plan_op(const OpOptions& options, const Catalog& catalog, const Settings& settings);

}  // namespace memprobe
