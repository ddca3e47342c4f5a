#pragma once

#include <functional>
#include <memory>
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
#include "supervisor/verdict/fit/simulated_run.h"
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
  std::string visible_gpu;  ///< the one that `--device cuda:N` leaves the program, as CUDA_VISIBLE_DEVICES names it
  bool has_stdin = true;
  bool is_quiet = false;  ///< only the end of its output is kept
  std::optional<double> every_seconds;
  bool saves_news = false;  ///< its report is written to a file as its peak rises
  Words own_packages;
  // Of `--peak`.
  std::optional<std::int64_t> budget_bytes;
  std::optional<std::int64_t> peak_tolerance_bytes;
  std::optional<std::int64_t> job_budget_bytes;
  std::shared_ptr<const Peak> baseline_peak;
  bool baseline_lacks_peak = false;
  std::string device = "cpu";  ///< a type, or one device as the program numbers them
  // Of `fit`.
  std::optional<FitRequest> fit;
  FitTrial trial;

  [[nodiscard]] bool is_for(const std::string& name) const { return name == device || name.starts_with(device + ":"); }
};

/// One of the two runs of `--side both`. Only the first, for the end, gets stdin and records calls.
ProgramRequest on_one_side(ProgramRequest request, Side side);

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
class Search;

/// How a report describes a case.
struct CaseLabel {
  std::string name;  ///< the end of its id; made from `words` when empty
  std::string title;
  Words words;    ///< the probe's own part of a command line that runs this case alone
  Words command;  ///< which ends that command line, after `--`
  Json params = Json::object();
  Words notes;
  std::string subcommand;  ///< that takes `words`, when it is not the probe's own
  std::string card;        ///< that is simulated, in place of a device
};

/// What the engine needs in order to start a case.
struct CaseLaunch {
  std::uint64_t memory_bytes = 0;  ///< known to be needed before it starts
  std::optional<double> timeout_seconds;
  std::optional<double> tight_seconds;  ///< for a case that nobody asked for; see `Trial`
  std::string malloc;                   ///< the allocator to preload: a name or a path
  std::string executorch;               ///< `--executorch`
  std::optional<SanitizerTool> tool;    ///< in place of the user's
};

/// What the judge needs besides the evidence.
struct CaseRules {
  Origin origin = Origin::user;
  bool known_valid = false;  ///< so a refusal tells of the build, and is not `rejected`
  std::optional<Expectation> expect;
  bool lists_every_fault = false;  ///< otherwise the first memory fault stands alone
  std::optional<InputClass> input_class;
  /// Says of a first run with findings that it need not be run again to confirm them.
  std::function<bool(const Result&)> needs_no_proof;
};

/// How a sweep finds the cases near this one.
struct CaseFamily {
  std::function<Case(Random&)> vary;
  /// The cases that are one step smaller, the largest step first.
  std::function<std::vector<Case>()> smaller;
  /// The call in its plain form, which must pass if this one is to count as equivalent input.
  std::function<Case()> twin;
  /// Cases that a sweep adds whatever their size, since they lie where the device's kernels change.
  std::function<std::vector<Case>()> thresholds;
  /// Starts the search that runs in this case's place. It is told how many run side by side.
  std::function<std::unique_ptr<Search>(std::size_t lanes)> search;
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

/// Chooses each case by what came of those before it.
class Search {
 public:
  virtual ~Search() = default;

  /// None if it has nothing to run until it hears of those that are running. With none running, that is its end.
  virtual std::optional<Case> next() = 0;
  /// Cases are numbered from 0 in the order that they start.
  virtual void take(std::size_t number, Outcome outcome) = 0;
  /// What it has to report by now, and has not yet given.
  virtual std::vector<Outcome> ready() = 0;
  /// The findings that it still holds, when it is cut short.
  virtual std::vector<Outcome> findings() { return {}; }
};

/// The operators of the LibTorch under test. It throws CannotCheck when there is none to ask.
struct Catalog {
  std::function<Description(const std::string& name)> describe;
  /// By name. The list is valid until the next call of either function.
  std::function<const std::vector<ListedOperator>&()> list;

  Description operator()(const std::string& name) const { return describe(name); }
};

/// Turns a probe's own options into cases for one LibTorch on one device. The cases may refer to the settings. Throws
/// UsageError.
using Planner = std::function<std::vector<Case>(const Catalog&, const Settings&)>;

inline bool is_hang(const Result& result) {
  return !result.findings.empty() && result.findings[0].kind == FindingKind::hang;
}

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

/// Throws a UsageError unless each name of `--keep` is that of an argument.
void require_arguments(const Words& names, const std::vector<Schema>& schemas);

/// Combinations that make no sense are skips. Throws a UsageError when no other is left.
void require_a_runnable_case(const std::vector<Case>& cases);

template <typename T>
std::vector<T> or_default(const std::vector<T>& given, T fallback) {
  return given.empty() ? std::vector<T>{std::move(fallback)} : given;
}

}  // namespace memprobe
