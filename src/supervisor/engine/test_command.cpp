#include "supervisor/engine/test_command.h"

#include <algorithm>

#include "supervisor/process/installation.h"

namespace memprobe {
namespace {

/// These select tests, spread them or write a file that the whole run wrote.
constexpr const char* kDroppedPytestFlags =
    "--lf --last-failed --ff --failed-first --sw --stepwise --pyargs -k?* -m?* -n?*";
constexpr const char* kDroppedPytestOptions = "-k -m -n --numprocesses --dist --deselect --junitxml --junit-xml";
constexpr const char* kPytestOptionsWithPaths = "-c --config-file --rootdir --confcutdir --basetemp --ignore --cov";

std::string file_of_test(const std::string& test) { return test.substr(0, test.find("::")); }

/// An id starts at pytest's root folder, which need not be the working one.
std::string test_from_here(const ProgramPlace& place) {
  const std::string& test = place.tests.at(0);
  const std::string file = file_of_test(test);
  std::error_code ignored;
  for (const Frame& frame : place.python_stack) {
    if (frame.file.ends_with("/" + file)) return fs::proximate(frame.file, ignored).string() + test.substr(file.size());
  }
  return test;
}

/// A path after another plugin's option may be its value, unless it holds the test.
bool selects_tests(const std::string& before, const std::string& word, const std::string& test) {
  std::error_code ignored;
  const std::string path = file_of_test(word);
  if (word.starts_with('-') || matches_any(kPytestOptionsWithPaths, before)) return false;
  if (!fs::is_directory(path, ignored) && !path.ends_with(".py")) return false;
  const bool may_be_value = before.starts_with("--") && before.find('=') == std::string::npos;
  return !may_be_value || path.ends_with(".py") ||
         !fs::relative(file_of_test(test), path, ignored).string().starts_with("..");
}

}  // namespace

Words command_for_test(const Words& command, const ProgramPlace& place) {
  const std::string test = test_from_here(place);
  auto word = std::ranges::find_if(command, [](const std::string& one) {
    return matches_any("pytest py.test pytest-3 -mpytest", fs::path(one).filename().string());
  });
  if (word == command.end()) return {"pytest", test};
  Words words(command.begin(), ++word);
  for (; word != command.end(); ++word) {
    const std::string& before = *std::prev(word);
    const bool is_dropped = matches_any(kDroppedPytestFlags, *word) || matches_any(kDroppedPytestOptions, before) ||
                            matches_any(kDroppedPytestOptions, word->substr(0, word->find('=')));
    if (!is_dropped && !selects_tests(before, *word, test)) words.push_back(*word);
  }
  words.push_back(test);
  return words;
}

}  // namespace memprobe
