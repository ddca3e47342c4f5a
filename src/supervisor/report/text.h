#pragma once

#include <string>

#include "memprobe/report.h"

namespace memprobe {

/// Its name, in capitals where it needs attention.
std::string label_of(Status status);

/// For people. Quiet cases fold into a table, and findings come last, where they do not scroll away.
std::string format_text(const Report& report);

/// A hunt prints each failure as it comes, and at its end the rest of the report, with a line for each of them that
/// needs no malformed input.
std::string format_failure(const Report& report, const Result& result);
std::string format_text_after_failures(const Report& report);

/// Colours the verdicts that start lines of a text report or comparison.
std::string with_colour(const std::string& text);

/// As it stands in a report, with its lines.
std::string format_finding(const Report& report, const Finding& finding);

/// The findings of a program that is still running.
std::string format_news(const Report& report, const Result& result);

}  // namespace memprobe
