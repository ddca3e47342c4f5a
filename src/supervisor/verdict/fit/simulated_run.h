#pragma once

// One run of a job on the simulated GPU: how it is set up, and what came of it.

#include <optional>
#include <string>

#include "common/base/text.h"
#include "memprobe/finding.h"
#include "memprobe/simulation.h"

namespace memprobe {

/// What `fit` asks for on one card.
struct FitRequest {
  std::string card;  ///< as the user names it
  Words writable;
  bool has_network = false;
  bool searches = false;                 ///< the command has a `{}`
  bool has_expandable_segments = false;  ///< by the user's own setting
};

/// `{}` or `X={}`. Other braces, as in a script for `python -c`, are the command's own.
inline bool is_searched_word(const std::string& word) {
  return word == "{}" || (word.ends_with("={}") && word.find_first_of(" \n;") == std::string::npos);
}

/// How one run differs from the plain one.
struct FitTrial {
  std::int64_t value = 0;  ///< of `{}`
  int room_percent = 100;
  bool guesses_high = false;
  bool tries_expandable_segments = false;
  std::int64_t steps = 0;  ///< in place of the user's

  bool operator==(const FitTrial&) const = default;
};

struct SimulatedEvent {
  std::string call;
  Stack python_stack;
};

struct SimulationReport {
  std::int64_t peak_bytes = 0;
  std::int64_t steps = 0;
  std::uint32_t facts = 0;
  std::optional<SimulatedEvent> unknown_call;
  std::optional<SimulatedEvent> guessed_size;
  std::optional<SimulatedEvent> ended_job;

  [[nodiscard]] bool has(SimulationFact fact) const { return (facts & fact) != 0; }
};

}  // namespace memprobe
