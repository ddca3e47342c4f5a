#pragma once

#include <map>
#include <memory>

#include "memprobe/heap.h"
#include "memprobe/memory_span.h"
#include "supervisor/process/installation.h"
#include "supervisor/process/symbols.h"
#include "supervisor/verdict/holders/holders.h"
#include "supervisor/verdict/holders/look_policy.h"
#include "supervisor/verdict/layers/modules.h"

namespace memprobe {

struct SentSite {
  SiteRecord record;
  std::uint32_t python_stack = 0;  ///< its number among those of the job
};

/// What the looks for one purpose have found, and could not explain.
struct LookFindings {
  HoldingHistory holdings;
  SiteBytes unexplained;  ///< at the last walk over all objects
};

/// What is known of one process that counts its memory. It outlives the process.
struct CountedProcess {
  pid_t pid = 0;
  BatchRecord latest;
  fs::path folder;
  std::shared_ptr<const MemoryMap> map;
  std::map<std::uint32_t, SentSite> sites;
  std::uint32_t pauses = 0;

  struct AtPeak : LookFindings {
    PeakLooks looks;
  };
  std::map<Space, AtPeak> peaks;
  LookFindings growth;
  SiteBytes looked_at_growth;
  HoldingsBySite most_garbage;              ///< that one look for growth found
  std::set<std::uint32_t> stacks_that_ran;  ///< as in PeakEvidence
  std::optional<Heap> heap_at_end;
  KnownModels models;
  LookFindings test;  ///< since its last question

  [[nodiscard]] std::string rank() const { return text_in(latest.rank); }
  [[nodiscard]] bool has_python() const { return latest.python.minor_version != 0; }
  /// One without stacks for a number that it has not described.
  [[nodiscard]] SentSite site(std::uint32_t number) const {
    return sites.contains(number) ? sites.at(number) : SentSite();
  }
};

using ProcessPointer = std::shared_ptr<CountedProcess>;

}  // namespace memprobe
