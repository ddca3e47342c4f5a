#pragma once

#include <optional>
#include <variant>

#include "memprobe/finding.h"
#include "memprobe/peak_record.h"
#include "memprobe/test_record.h"
#include "supervisor/verdict/holders/look_policy.h"

namespace memprobe {

struct SitePart {
  SiteRecord record;
  Stack python_stack;
};

struct SpanPart {
  SpanRecord record;
  std::vector<SiteChange> changes;
};

struct GainsPart {
  GainsRecord record;
  std::vector<SiteGain> sites;
};

struct SentMoment {
  MomentRecord record;
  Stack python_stack;
  std::vector<SiteLevel> sites;
};

struct SentResident {
  ResidentRecord record;
  Stack python_stack;
  std::vector<std::pair<MappedFileRecord, FileName>> files;
};

struct PeakPart {
  PeakRecord record;
  std::vector<TimePoint> curve;
  std::array<SentResident, 2> resident;  ///< at the peak, and the highest
  Stack python_stack;
  std::vector<PeakSiteRecord> changed;
  std::vector<SentMoment> moments;
  std::vector<PeakSiteRecord> at_refusal;
};

struct TestPart {
  TestRecord record;
  std::vector<TestSiteRecord> sites;
};

struct CountsBatch {
  BatchRecord record;
  std::vector<std::variant<SitePart, SpanPart, PeakPart, Pause, TestPart, GainsPart>> parts;
};

/// None for one that was cut off or is damaged.
std::optional<CountsBatch> read_counts(std::string_view message);

}  // namespace memprobe
