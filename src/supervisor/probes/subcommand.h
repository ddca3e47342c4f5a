#pragma once

// A subcommand and its options as plain data, and helpers for writing them. cli/command_line.cpp hands them to CLI11.

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "common/base/text.h"
#include "memprobe/tensor.h"
#include "supervisor/verdict/case.h"

namespace memprobe {

/// `OP ARG...` for each step of a chain.
using Steps = std::vector<Words>;

/// An option's value, as the user typed it.
using Text = const std::string&;

struct Option {
  std::string name;
  std::string value_name;  ///< empty for a flag
  std::string help;
  /// Called for each occurrence. Throws a UsageError that says what it accepts.
  std::function<void(Text)> apply;
  Words choices;            ///< for shells to complete
  bool takes_more = false;  ///< the words after its value are further values
};

/// The functions write into an object of the subcommand's own, which must outlive them.
struct Subcommand {
  std::string description;
  std::string epilogue;
  std::vector<Option> options;
  /// It has one of these if it takes operands. That is called once, even when there are none. Throws UsageError.
  std::function<void(const Steps&)> take_calls;
  std::function<void(const Words&)> take_words;
  std::string name;                                ///< the table that lists it fills this in
  std::function<void(const Words&)> take_command;  ///< in place of those two: its first word ends the options
  std::function<void(Planner)> take_plan_line;     ///< with it, the subcommand has `--from PLAN`
  std::function<std::string()> reply;              ///< a text to print in place of running, or nothing

  [[nodiscard]] bool takes_operands() const { return take_calls || take_words || take_command; }
};

/// An option may repeat, and a value that does adds no case.
template <typename T>
void append(std::vector<T>& list, const std::vector<T>& values) {
  const auto earlier = static_cast<std::ptrdiff_t>(list.size());
  for (const T& value : values) {
    const auto searched_end = std::is_integral_v<T> ? list.begin() + earlier : list.end();  // parse_list has no repeats
    if (std::find(list.begin(), searched_end, value) == searched_end) list.push_back(value);
  }
}

template <typename T, typename Parse>
void append_each(std::vector<T>& list, Text text, Parse parse) {
  for (const std::string& item : split(text, ',')) append(list, {parse(item)});
}

Option dtype_option(std::vector<Dtype>& dtypes, const std::string& choices);
Option layout_option(std::vector<Layout>& layouts, const std::string& whose);

}  // namespace memprobe
