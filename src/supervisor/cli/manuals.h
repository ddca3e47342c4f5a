#pragma once

#include <string>

namespace memprobe {

/// The man page, or the completions for a shell, made from the same option tables that CLI11 is given.
/// Throws a UsageError for another name.
std::string generate_manual(const std::string& name);

}  // namespace memprobe
