#pragma once

// What was live at a job's peak, as a report gives it.

#include <optional>
#include <string>
#include <vector>

#include "memprobe/finding.h"
#include "memprobe/heap.h"

namespace memprobe {

/// One without stacks stands for all that has no site of its own.
struct PeakSite {
  std::int64_t bytes = 0;
  std::int64_t blocks = 0;
  Role role = Role::other;
  Stack python_stack;
  Stack stack;
  Elements elements;                         ///< of its largest tensor or array
  std::optional<std::int64_t> change_bytes;  ///< against a baseline
  std::optional<Holder> holder;
  bool is_sampled = false;  ///< so its bytes and blocks are estimates
  Phase phase = Phase::other;
  std::string module;
  // In a backward pass, of the node that was running.
  std::string operator_name;
  Stack forward_stack;
};

/// One `nn.Module` without its children, or like ones together.
struct PeakModule {
  std::string name;
  std::string class_name;
  RoleBytes roles{};
};

/// Starts the name that stands for the work which follows a module, such as a loss.
inline constexpr std::string_view kAfterModule = "after ";

enum class TradeoffKind : std::uint8_t { foreach, checkpointing, attention, gathered, prefetch, allocator };

inline constexpr std::array kTradeoffNames{"foreach",  "checkpointing", "attention",
                                           "gathered", "prefetch",      "allocator"};

/// A change that would lower a figure by about that much, and that costs something.
struct Tradeoff {
  TradeoffKind kind = TradeoffKind::foreach;
  std::int64_t bytes = 0;
  std::string cost;
  std::string change;
  std::string figure;        ///< that it lowers, unless that is the live peak
  std::string saved_advice;  ///< in place of those three, if it was read from a report
};

enum class SavingKind : std::uint8_t { no_grad, view, cycle, traceback, idle };

inline constexpr std::array kSavingNames{"no-grad", "view", "cycle", "traceback", "idle"};

/// A change that would lower the peak by that much.
struct Saving {
  SavingKind kind = SavingKind::idle;
  std::int64_t bytes = 0;
  Stack
      python_stack;  ///< the line to wrap in no_grad, the last to use an idle variable, or else the one that allocated
  std::optional<Holder> holder;
  std::string variable;      ///< that is idle
  bool is_before = false;    ///< it is to be deleted before that line, which follows a loop or a branch
  bool needs_none = false;   ///< in place of del
  int last_line = 0;         ///< of those to wrap
  std::string saved_advice;  ///< if it was read from a report
};

struct ProcessPeak {
  int pid = 0;
  std::string rank;
  std::string name;  ///< for people
  std::int64_t live_bytes = 0;
  std::int64_t resident_bytes = 0;  ///< its highest
  std::vector<TimePoint> curve;
};

struct ResidentPeak {
  double seconds = 0;
  std::int64_t live_bytes = 0;
  Stack python_stack;
  ResidentAccount account;
};

struct Peak {
  std::int64_t live_bytes = 0;
  double seconds = 0;
  Stack python_stack;
  RoleBytes roles{};
  std::vector<PeakSite> sites;  ///< the largest first, or with a baseline the largest change
  std::vector<Saving> savings;
  std::vector<ProcessPeak> processes;  ///< the highest few; the peak is that of the first
  ResidentAccount account;
  std::optional<ResidentPeak> resident_peak;  ///< where much more was resident at another moment
  std::int64_t limit_bytes = 0;               ///< of the job's cgroup or the machine
  std::optional<std::string> gpu;             ///< a device of any type, as its process numbers them; none for the host
  std::int64_t reserved_bytes = 0;            ///< the most that PyTorch's allocator took of that; 0 if it does not say
  std::optional<std::int64_t> budget_bytes;
  std::optional<std::int64_t> baseline_bytes;
  std::optional<std::vector<HeapHolder>> held_at_end;  ///< when the main script of that process ended
  Phase phase = Phase::other;
  std::uint32_t step = 0;           ///< 0 unless the job trains
  std::vector<PeakModule> modules;  ///< the largest first
  std::vector<Tradeoff> tradeoffs;
};

}  // namespace memprobe
