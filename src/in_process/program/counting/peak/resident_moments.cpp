#include "in_process/program/counting/peak/resident_moments.h"

#include "in_process/program/counting/levels.h"
#include "in_process/program/counting/malloc_heap.h"
#include "in_process/program/counting/mapping_table.h"
#include "in_process/program/counting/pages.h"
#include "in_process/program/counting/peak/moments.h"
#include "in_process/program/python/interpreter.h"
#include "in_process/program/python/stacks.h"

namespace memprobe::guard {
namespace {

/// Two levels within this part of each other are the same.
constexpr std::int64_t kPartsOfSamePeak = 100;

bool is_near(std::int64_t bytes, std::int64_t peak_bytes) {
  return bytes >= peak_bytes - peak_bytes / kPartsOfSamePeak;
}

bool is_at_live_peak() { return is_near(live_bytes_in(kHostSpace), levels.spaces[kHostSpace].peak_bytes); }

bool is_at_new_peak(const Counts& counts) {
  return finds_peak() && is_at_live_peak() &&
         !is_near(counts.own.resident_moments[0].record.live_bytes, live_bytes_in(kHostSpace));
}

void list_mapped_files(Counts& counts, ResidentMoment& moment) {
  for (const Mapped& one : counts.mappings()) {
    if (!one.is_of_file() || one.backing == Backing::file_in_memory || one.block.role == Role::other) continue;
    moment.record.mapped_bytes += one.use.clean;
    const std::span listed = std::span(moment.files).first(moment.record.files);
    const auto known = std::ranges::find_if(
        listed, [&](const MappedFileRecord& file) { return file.name == one.file && file.role == one.block.role; });
    const auto place = static_cast<std::size_t>(known - listed.begin());
    if (place == moment.files.size()) continue;
    if (known == listed.end()) moment.files[moment.record.files++] = {one.file, one.block.role};
    moment.files[place].resident_bytes += one.use.clean;
    moment.files[place].bytes += static_cast<std::int64_t>(one.block.size) - one.use.touched;
  }
}

/// Returns the moments that this one has replaced.
std::array<ResidentMoment*, 2> note_resident_moment(Counts& counts) {
  const ResidentStatus status = resident_status();
  ResidentMoment& now = counts.scratch_moment;
  now.record = {.seconds = static_cast<double>(now_nanoseconds()) / 1e9,
                .live_bytes = live_bytes_in(kHostSpace),
                .own_bytes = status.anonymous_bytes + status.shared_bytes,
                .file_bytes = status.file_bytes};
  now.python_stack = python_thread() != nullptr && !python_has_ended() ? current_python_stack()
                                                                       : levels.latest_moment.python_stack.load();
  list_mapped_files(counts, now);
  raise_record(program->peak_anonymous, status.anonymous_bytes);
  auto& [at_peak, highest] = counts.own.resident_moments;
  const bool is_new_peak = !is_near(at_peak.record.live_bytes, now.record.live_bytes);
  const bool is_peaks = is_at_live_peak() && (is_new_peak || now.record.weight() > at_peak.record.weight());
  return {is_peaks ? &(at_peak = now) : nullptr,
          now.record.weight() > highest.record.weight() ? &(highest = now) : nullptr};
}

/// Says whether anything may have changed.
bool recount(Counts& counts, TimeShare<0>& time_for_files, bool is_urgent) {
  const std::int64_t faults = page_faults();
  if (std::exchange(counts.faults_at_recount, faults) == faults && !is_urgent) return false;
  recount_mappings(counts, MappingSize::piece);
  time_for_files.run_if_due(is_urgent, [&] { recount_files(counts); });
  return true;
}

}  // namespace

void watch_for_end_of_peak(Counts& counts) {
  const std::int64_t live_bytes = live_bytes_in(kHostSpace);
  if (is_at_new_peak(counts)) levels.end_of_new_peak = live_bytes - live_bytes / (2 * kPartsOfSamePeak);
}

void recount_if_due() {
  with_counts([](Counts& counts) {
    const bool is_urgent = is_at_new_peak(counts);
    counts.time_for_mappings.run_if_due(is_urgent, [&] { recount(counts, counts.time_for_files_at_rise, is_urgent); });
  });
}

void measure_moment(bool insists) {
  std::array<ResidentMoment*, 2> replaced{};
  with_counts([&](Counts& counts) {
    const bool is_urgent = insists || is_at_new_peak(counts);
    counts.time_for_moments.run_if_due(is_urgent, [&] {
      if (recount(counts, counts.time_for_files, is_urgent) && finds_peak() && under_test)
        replaced = note_resident_moment(counts);
    });
  });
  if (replaced == decltype(replaced){}) return;
  const auto free_bytes = static_cast<std::int64_t>(malloc_statistics().free_bytes);
  with_counts([&](Counts&) {
    for (ResidentMoment* moment : replaced) {
      if (moment != nullptr) moment->record.free_heap_bytes = free_bytes;
    }
  });
}

void before_fall(bool insists) {
  measure_moment(insists);
  if (finds_peak()) with_counts(note_moment_of_touches);
}

/// A library may be unloaded as its headers are read.
std::int64_t static_bytes(Counts& counts, bool insists) {
  counts.time_for_static_data.run_if_due(insists, [&] {
    PageMap page_map;
    counts.static_bytes = resident_status().stack_bytes;
    for (const LibraryInfo& library : known_libraries()) {
      AddressRange data{UINTPTR_MAX, 0};
      const auto find_data = [&] {
        for (const ElfImage::Segment& segment : library.image.segments()) {
          const std::uintptr_t begin = library.image.base() + segment.p_vaddr;
          if (segment.p_type == PT_LOAD && (segment.p_flags & PF_W) != 0)
            data = {std::min(data.begin, begin), std::max(data.end, begin + segment.p_memsz)};
        }
      };
      if (library.presence != Presence::gone && !faults(find_data) && data.begin < data.end)
        counts.static_bytes += page_map.use_of(data).written_bytes;
    }
  });
  return counts.static_bytes;
}

void write_resident_moments(Counts& counts) {
  Message& outbox = counts.own.outbox;
  for (const ResidentMoment& moment : counts.own.resident_moments) {
    outbox.add(moment.record);
    send_python_stack(moment.python_stack, outbox);
    for (const MappedFileRecord& file : std::span(moment.files).first(moment.record.files))
      outbox.add(file, counts.file_names[file.name]);
  }
}

}  // namespace memprobe::guard
