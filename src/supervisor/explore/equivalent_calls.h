#pragma once

// Calls that must give the same result as another: the same values in other layouts, or through `out=`.

#include <optional>
#include <vector>

#include "common/base/random.h"
#include "common/base/text.h"
#include "memprobe/call.h"

namespace memprobe {

bool is_out_argument(const Parameter& parameter);

/// Among an operator's overloads, the one that returns what `with_out` writes to its `out=` arguments.
std::optional<Schema> functional_overload(const Schema& with_out, const std::vector<Schema>& overloads);
Call without_outs(const Call& call, const Schema& functional);
/// `returned` is what the functional call gave. None when that does not fit the `out=` arguments.
std::optional<Call> with_outs(const Call& functional, const Schema& with_out, const std::vector<Value>& returned);

/// Whether any dense tensor of the calls lies in another way than a new one does.
bool has_rearranged_tensor(std::vector<Call> calls);

/// Whether the two differ only in where their elements lie.
bool same_values(std::vector<Call> a, std::vector<Call> b);

/// The calls with one tensor, or all, in each other layout. Arguments that are named in `kept` stay as they are. An
/// expanded tensor repeats its first row, so it is the plain form of these calls that they must agree with.
std::vector<std::vector<Call>> in_each_layout(const std::vector<Call>& calls, const Words& kept);
/// The same with a few layouts at random.
std::vector<Call> in_any_layout(std::vector<Call> calls, const Words& kept, Random& random);

}  // namespace memprobe
