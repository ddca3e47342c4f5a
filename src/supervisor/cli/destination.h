#pragma once

#include <optional>
#include <set>
#include <string>

#include "supervisor/cli/options.h"
#include "supervisor/cli/output_file.h"

namespace memprobe {

/// A message on stderr.
void tell(const std::string& message);
/// A reader that has gone, as `head` does, is no failure. Throws CannotCheck.
void print(const std::string& text);

/// The ranks of a job share one command line, and each needs a file of its own: this fills in `{host}` and `{rank}`.
std::string path_for_rank(const std::string& path);

std::string format_report(const Report& report, Format format, const std::string& file_name = "");

/// Whether it is that of `run --pytest`.
bool is_for_plugin(const Report& report);

/// Where a report goes. Each file is found to be writable before the work starts.
class Destination {
 public:
  explicit Destination(const Invocation& invocation);

  /// Whether the result is printed as it comes: on stdout, each as JSON Lines, and the failures of a hunt as text.
  [[nodiscard]] bool streams(const Result& result) const;
  void stream(const Report& report, const Result& result) const;

  /// What cannot go to its file goes to stdout, so that the run is not lost.
  void deliver(const std::function<std::string(Format)>& text_in) const;
  void deliver(const Report& report) const;
  /// Prints the findings that are new on stderr, and rewrites a regular file, so that a kill loses neither. Until there
  /// is a finding or a peak the file is left alone, as a dashboard may be reading it, unless this is the verdict so
  /// far.
  void deliver_partial(const Report& report, bool is_verdict);
  [[nodiscard]] bool can_rewrite() const;
  /// The findings of one test, as the plugin gets them. They are not printed again at the end.
  std::string hand_to_test(const Report& report);

 private:
  struct Target {
    Format format;
    std::string name;  ///< without folder and suffix
    OutputFile file;
  };

  void show(const std::string& text) const;
  void write_files(const std::function<std::string(const Target&)>& text_for) const;
  void tell_what_tests_did_not(const Report& report) const;

  std::vector<Target> targets_;
  std::optional<Format> on_stdout_;
  bool text_on_stderr_;  ///< stdout is the program's
  bool streams_failures_ = false;
  std::set<std::string> printed_findings_;
  std::set<std::pair<std::string, std::string>> handed_to_tests_;  ///< a fingerprint and a test
};

}  // namespace memprobe
