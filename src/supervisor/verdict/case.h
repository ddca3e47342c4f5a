#pragma once

#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "common/base/random.h"
#include "common/base/text.h"
#include "memprobe/evidence.h"
#include "memprobe/program.h"
#include "memprobe/report.h"
#include "memprobe/request.h"
#include "supervisor/verdict/settings.h"

namespace memprobe {

inline constexpr std::size_t kMaxCases = 100'000;

struct BatchRequest {
  BatchNode batch;
  std::string function;  ///< `MODULE:FUNCTION` or `FILE.py:FUNCTION`
  std::string source;    ///< the user's function that makes the batch in place of `batch`, named in the same way
};

/// A command to run under the guard heap.
struct ProgramRequest {
  Words command;
  ProgramOptions options;
  std::optional<double> timeout_seconds;
  bool stdout_to_stderr = false;
  /// It is memprobe's own script, for the Python of the LibTorch under test, and gets no terminal.
  bool own_script = false;
  std::int64_t tolerance_bytes = std::int64_t{2} << 20U;  ///< of `--leaks`
};

/// What to ask of a worker, or the reason why the case cannot run.
using Work =
    std::variant<Trouble, AlignRequest, LockRequest, BatchRequest, OperatorRequest, LeakRequest, ProgramRequest>;

/// Who asked for a case.
enum class Origin {
  user,         ///< the command line names it
  default_set,  ///< the command line names its probe
  extra,        ///< the probe adds it where the machine has what it needs
  variation,    ///< a sweep or a shrink made it
};

struct Case;

/// How a report describes a case.
struct CaseLabel {
  std::string name;  ///< the end of its id; made from `words` when empty
  std::string title;
  Words words;    ///< the probe's own part of a command line that runs this case alone
  Words command;  ///< which ends that command line, after `--`
  Json params = Json::object();
  Words notes;
};

/// What the engine needs in order to start a case.
struct CaseLaunch {
  std::uint64_t memory_bytes = 0;  ///< known to be needed before it starts
  std::optional<double> timeout_seconds;
  std::string malloc;                 ///< the allocator to preload: a name or a path
  std::string executorch;             ///< `--executorch`
  std::optional<SanitizerTool> tool;  ///< in place of the user's
};

/// What the judge needs besides the evidence.
struct CaseRules {
  Origin origin = Origin::user;
  bool known_valid = false;  ///< so a refusal tells of the build, and is not `rejected`
  std::optional<Expectation> expect;
  bool lists_every_fault = false;  ///< otherwise the first memory fault stands alone
};

/// How a sweep finds the cases near this one.
struct CaseFamily {
  std::function<Case(Random&)> vary;
  /// The cases that are one step smaller, the largest step first.
  std::function<std::vector<Case>()> smaller;
  /// Cases that a sweep adds whatever their size, since they lie where the device's kernels change.
  std::function<std::vector<Case>()> thresholds;
};

struct Case {
  CaseLabel label;
  Work work;
  CaseLaunch launch;
  CaseRules rules;
  CaseFamily family;
};

/// A case and what came of it.
struct Outcome {
  Case planned;
  Result result;
};

/// Looks an operator up in the LibTorch under test. Throws CannotCheck when there is none to ask.
using Catalog = std::function<Description(const std::string& name)>;

/// Turns a probe's own options into cases for one LibTorch on one device. The cases may refer to the settings. Throws
/// UsageError.
using Planner = std::function<std::vector<Case>(const Catalog&, const Settings&)>;

/// The operator calls of a case, or null.
const Program* program_of(const Work& work);
Program* program_of(Work& work);

/// Stable across runs and hosts: `topk/cpu/shape=8x64,k=4`.
std::string case_id(const std::string& probe, const CaseLabel& label, const std::string& device);

/// The case's own timeout, else the user's, else one that grows with its size and the detector's `slowdown`.
double timeout_seconds(const Case& planned, const Settings& settings, double slowdown);

bool needs_torch(const Work& work);

/// Throws a UsageError when lists of these lengths multiply into too many cases.
void limit_cases(std::initializer_list<std::size_t> list_lengths);

/// Combinations that make no sense are skips. Throws a UsageError when no other is left.
void require_a_runnable_case(const std::vector<Case>& cases);

template <typename T>
std::vector<T> or_default(const std::vector<T>& given, T fallback) {
  return given.empty() ? std::vector<T>{std::move(fallback)} : given;
}

}  // namespace memprobe
