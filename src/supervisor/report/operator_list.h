#pragma once

#include <string>
#include <vector>

#include "memprobe/evidence.h"

namespace memprobe {

/// What `ops` prints: a line for each operator, with its schema and its back ends.
std::string format_operators_text(const std::vector<ListedOperator>& operators);
std::string format_operators_json(const std::vector<ListedOperator>& operators);

}  // namespace memprobe
