#pragma once

#include <functional>

#include "common/tensor/bind.h"
#include "supervisor/verdict/case.h"

namespace memprobe {

/// `OP ARG...` for each step of a chain.
using Steps = std::vector<Words>;

/// Makes a probe's case of some calls.
using CaseMaker = std::function<Case(const std::vector<Call>&)>;

/// Throws a UsageError with near matches when the operator is unknown.
Schema find_schema(const Catalog& catalog, const std::string& name);

/// A request to run the calls under every detector.
OperatorRequest operator_request(std::vector<Call> calls, const Settings& settings);

/// Runs `make` for a preset. A missing LibTorch or operator becomes the case's error.
Work preset_work(const std::function<Work()>& make);

/// The case for the user's own calls, with the means to sweep and shrink it. Throws UsageError.
Case plan_steps(const std::string& probe, const Steps& steps, const Catalog& catalog, const NpyReader& read_npy,
                const CaseMaker& make);

/// What `op` and `leak OP` share: title, words, params and size.
Case describe_calls(const std::string& probe, const std::vector<Call>& calls);

Case plan_op(const Steps& steps, const Catalog& catalog, const NpyReader& read_npy, const Settings& settings);

}  // namespace memprobe
