#include "supervisor/program/counts/counts_message.h"

#include "supervisor/program/program_listener.h"
#include "supervisor/program/program_stacks.h"

namespace memprobe {
namespace {

template <typename Record>
bool read_records(std::string_view& message, std::size_t count, std::vector<Record>& records) {
  if (count > message.size() / sizeof(Record)) return false;
  records.resize(count);
  return std::ranges::all_of(records, [&](Record& record) { return read_record(message, record); });
}

bool read_stack(std::string_view& message, Stack& stack) {
  std::optional<Stack> read = read_python_stack(message);
  if (read) stack = std::move(*read);
  return read.has_value();
}

bool read_part(std::string_view& message, SitePart& part) {
  return read_record(message, part.record) && read_stack(message, part.python_stack);
}

bool read_part(std::string_view& message, SpanPart& part) {
  return read_record(message, part.record) && read_records(message, part.record.changes, part.changes);
}

bool read_part(std::string_view& message, GainsPart& part) {
  return read_record(message, part.record) && read_records(message, part.record.sites, part.sites);
}

bool read_resident(std::string_view& message, SentResident& sent) {
  if (!read_record(message, sent.record) || !read_stack(message, sent.python_stack)) return false;
  while (sent.files.size() < sent.record.files) {
    auto& [file, name] = sent.files.emplace_back();
    if (!read_record(message, file) || !read_record(message, name)) return false;
  }
  return true;
}

bool read_part(std::string_view& message, PeakPart& part) {
  const PeakRecord& record = part.record;
  if (!read_record(message, part.record) || record.space >= kSpaces ||
      !read_records(message, record.points, part.curve) || !read_resident(message, part.resident[0]) ||
      !read_resident(message, part.resident[1]) || !read_stack(message, part.python_stack) ||
      !read_records(message, record.sites, part.changed) ||
      std::ranges::any_of(part.curve, [](const TimePoint& one) { return one.phase > Phase::optimizer; }))
    return false;
  while (part.moments.size() < record.moments) {
    SentMoment& moment = part.moments.emplace_back();
    if (!read_record(message, moment.record) || !read_stack(message, moment.python_stack) ||
        !read_records(message, moment.record.sites, moment.sites))
      return false;
  }
  return read_records(message, record.refusal.sites, part.at_refusal);
}

bool read_part(std::string_view& message, Pause& part) {
  return read_record(message, part.record) && part.record.space < kSpaces &&
         part.record.reason <= PauseReason::test_kept && read_records(message, part.record.sites, part.large_sites);
}

bool read_part(std::string_view& message, TestPart& part) {
  return read_record(message, part.record) && read_records(message, part.record.sites, part.sites);
}

template <typename Part>
bool read_into(CountsBatch& batch, std::string_view& message) {
  return read_part(message, std::get<Part>(batch.parts.emplace_back(Part())));
}

}  // namespace

std::optional<CountsBatch> read_counts(std::string_view message) {
  // In the order of CountsPart.
  constexpr std::array kReaders{read_into<SitePart>, read_into<SpanPart>, read_into<PeakPart>,
                                read_into<Pause>,    read_into<TestPart>, read_into<GainsPart>};
  CountsBatch batch;
  if (!read_record(message, batch.record) || message.size() != batch.record.bytes) return std::nullopt;
  for (std::uint32_t part = 0; !message.empty();) {
    if (!read_record(message, part) || part >= kReaders.size() || !kReaders.at(part)(batch, message))
      return std::nullopt;
  }
  return batch;
}

}  // namespace memprobe
