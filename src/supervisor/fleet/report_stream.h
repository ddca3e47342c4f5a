#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "supervisor/fleet/leftovers.h"

namespace memprobe {

/// Picks whole JSON objects out of a job's output: one after another or a line each, with or without the prefixes of
/// `srun --label` or pdsh, and with log lines between. It keeps only the objects that are under way.
class ReportStream {
 public:
  struct Where {
    std::string label;  ///< the task, if the lines had one
    std::size_t line = 0;
  };
  using OnObject = std::function<void(std::string_view json, const Where&)>;
  /// Hears of an object that stops before its end, with what there was of it.
  using OnCut = OnObject;

  static constexpr std::size_t kMaxObjectBytes = std::size_t{1} << 30U;

  /// `leftovers` gets all text that is in no object.
  ReportStream(OnObject on_object, OnCut on_cut, Leftovers& leftovers)
      : on_object_(std::move(on_object)), on_cut_(std::move(on_cut)), leftovers_(leftovers) {}

  /// Takes the bytes in pieces of any size.
  void feed(std::string_view bytes);
  void finish();
  /// Throws CannotCheck, as `feed` does, for text that has passed kMaxObjectBytes.
  static void limit_size(const std::string& text);

 private:
  struct Task {
    Where where;
    std::string text;
    int depth = 0;
    bool in_string = false;
    bool escaped = false;
    bool continues = false;  ///< its last line may have been broken by srun
    bool orphaned = false;   ///< it is in the rest of an object whose start is lost
  };

  void take_line(std::string_view line);
  void take_content(Task& task, std::string_view content);
  /// Returns the content from where an object starts, or nothing.
  std::string_view seek_object(Task& task, std::string_view content);
  /// Returns what follows the end of the object, if the content holds it.
  std::string_view scan(Task& task, std::string_view content);
  void cut(Task& task);

  OnObject on_object_;
  OnCut on_cut_;
  Leftovers& leftovers_;
  std::string partial_line_;
  std::size_t line_number_ = 0;
  std::map<std::string, Task, std::less<>> tasks_;
};

}  // namespace memprobe
