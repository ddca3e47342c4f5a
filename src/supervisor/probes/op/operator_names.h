#pragma once

// Choosing operators by name.

#include <string>
#include <vector>

#include "supervisor/verdict/case.h"

namespace memprobe {

std::string without_overload(const std::string& name);
/// Without its namespace too.
std::string bare_name(const std::string& name);

/// "; did you mean ...?" with the overloads of the name, or else the names that look like it. It may be empty.
std::string operators_like(const std::string& name, const Words& known);

/// The operators that shell patterns pick, by name. With none, those that the user's libraries define, or without such
/// libraries `aten::*`. Throws a UsageError for a pattern that matches nothing, and CannotCheck.
std::vector<ListedOperator> choose_operators(const Words& patterns, const Catalog& catalog, const Settings& settings);

/// The schemas that share the operator's name, its own included.
std::vector<Schema> overloads_of(const std::string& name, const Catalog& catalog);

/// Why memprobe makes no call of its own to the operator, since it touches files or the network; or nothing.
std::string reason_to_leave_out(const Schema& schema);

}  // namespace memprobe
