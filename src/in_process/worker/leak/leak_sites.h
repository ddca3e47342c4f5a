#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "memprobe/evidence.h"
#include "memprobe/guard.h"

namespace memprobe {

/// The name of an input whose storage is still alive; empty when there is none.
std::string retained_input(const GuardApi& guard);

/// Traces allocations during its life, and says where those come from that pile up.
class LeakTracer {
 public:
  explicit LeakTracer(const GuardApi& guard);
  LeakTracer(const LeakTracer&) = delete;
  LeakTracer& operator=(const LeakTracer&) = delete;
  ~LeakTracer() { guard_.trace_ledger(false); }

  /// Retained inputs first, then the largest.
  [[nodiscard]] std::vector<LeakSite> sites() const;

 private:
  /// How many live blocks there are of each caller and size.
  using Census = std::map<std::pair<std::uint64_t, std::uint64_t>, std::uint64_t>;

  [[nodiscard]] Census take_census() const;

  const GuardApi& guard_;
  Census before_;
};

}  // namespace memprobe
