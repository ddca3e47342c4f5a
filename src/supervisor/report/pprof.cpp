#include "supervisor/report/pprof.h"

#include <zlib.h>

#include <protozero/pbf_writer.hpp>

#include "common/base/errors.h"
#include "supervisor/report/finding_lines.h"
#include "supervisor/report/heap_lines.h"
#include "supervisor/report/peak/call_paths.h"
#include "supervisor/report/peak/peak_lines.h"
#include "supervisor/verdict/fingerprint.h"

namespace memprobe {
namespace {

// The numbers of the fields in profile.proto. A message that only has small fields is written as numbers from 1 on.
enum ProfileField : std::uint8_t {
  profile_sample_type = 1,
  profile_sample = 2,
  profile_location = 4,
  profile_function = 5,
  profile_string_table = 6,
  profile_time_nanos = 9,
  profile_duration_nanos = 10,
  profile_default_sample_type = 14
};
enum SampleField : std::uint8_t { sample_location_id = 1, sample_value = 2, sample_label = 3 };
enum LocationField : std::uint8_t { location_id = 1, location_line = 4 };

void add_numbers(protozero::pbf_writer& parent, protozero::pbf_tag_type field,
                 std::initializer_list<std::int64_t> numbers) {
  protozero::pbf_writer message(parent, field);
  protozero::pbf_tag_type next = 1;
  for (const std::int64_t number : numbers) message.add_int64(next++, number);
}

struct ProfileSample {
  Stack path;  ///< the outermost first
  std::int64_t blocks = 0;
  std::int64_t bytes = 0;
  bool is_growth = false;
  std::map<std::string, std::string> labels;
};

class ProfileWriter {
 public:
  ProfileWriter(const Report& report, bool has_live, bool has_growth) : has_live_(has_live), has_growth_(has_growth) {
    constexpr std::int64_t kNanoseconds = 1'000'000'000;
    number_of("");
    if (has_live) {
      add_numbers(profile_, profile_sample_type, {number_of("inuse_objects"), number_of("count")});
      add_numbers(profile_, profile_sample_type, {number_of("inuse_space"), number_of("bytes")});
    }
    if (has_growth) add_numbers(profile_, profile_sample_type, {number_of("leaked_space"), number_of("bytes")});
    profile_.add_int64(profile_default_sample_type, number_of(has_live ? "inuse_space" : "leaked_space"));
    profile_.add_int64(profile_time_nanos, report.started_unix_seconds * kNanoseconds);
    profile_.add_int64(profile_duration_nanos, static_cast<std::int64_t>(report.duration_seconds * kNanoseconds));
  }

  void add(const ProfileSample& one) {
    std::vector<std::int64_t> locations;
    for (auto frame = one.path.rbegin(); frame != one.path.rend(); ++frame) locations.push_back(number_of(*frame));
    std::vector<std::int64_t> values;
    if (has_live_) values = {one.blocks, one.is_growth ? 0 : one.bytes};
    if (has_growth_) values.push_back(one.is_growth ? one.bytes : 0);
    std::vector<std::pair<std::int64_t, std::int64_t>> labels;
    for (const auto& [key, text] : one.labels) {
      if (!text.empty()) labels.emplace_back(number_of(key), number_of(text));
    }
    protozero::pbf_writer sample(profile_, profile_sample);
    sample.add_packed_int64(sample_location_id, locations.begin(), locations.end());
    sample.add_packed_int64(sample_value, values.begin(), values.end());
    for (const auto& [key, text] : labels) add_numbers(sample, sample_label, {key, text});
  }

  [[nodiscard]] const std::string& bytes() const { return bytes_; }

 private:
  std::int64_t number_of(const std::string& text) {
    const auto [entry, is_new] = strings_.try_emplace(text, std::ssize(strings_));
    if (is_new) profile_.add_string(profile_string_table, printable(text));
    return entry->second;
  }

  /// pprof tells functions apart by name alone, and every model has a `forward`.
  std::int64_t number_of(const Frame& frame) {
    const std::string name = frame.file.empty() ? frame.function : from_here(frame.file) + ":" + frame.function;
    const auto [function, is_new_function] = functions_.try_emplace(name, std::ssize(functions_) + 1);
    if (is_new_function)
      add_numbers(profile_, profile_function, {function->second, number_of(name), 0, number_of(frame.file)});
    const auto [location, is_new] = locations_.try_emplace({function->second, frame.line}, std::ssize(locations_) + 1);
    if (is_new) {
      protozero::pbf_writer message(profile_, profile_location);
      message.add_int64(location_id, location->second);
      add_numbers(message, location_line, {function->second, frame.line});
    }
    return location->second;
  }

  bool has_live_;
  bool has_growth_;
  std::string bytes_;
  protozero::pbf_writer profile_{bytes_};
  std::map<std::string, std::int64_t> strings_;
  std::map<std::string, std::int64_t> functions_;
  std::map<std::pair<std::int64_t, int>, std::int64_t> locations_;
};

void add_samples(const Peak& peak, bool names_device, ProfileWriter& profile) {
  const std::string device = peak.gpu.value_or("cpu");
  for (const PeakSite& site : peak.sites) {
    Stack path = call_path_of(site);
    if (names_device) path.insert(path.begin(), {device});
    if (site.bytes == 0) continue;
    profile.add({path,
                 site.blocks,
                 site.bytes,
                 false,
                 {{"device", device},
                  {"role", kRoleNames.at(static_cast<std::size_t>(site.role))},
                  {"phase", kPhaseNames.at(static_cast<std::size_t>(site.phase))},
                  {"module", site.module},
                  {"held_by", site.holder ? site.holder->path : ""}}});
  }
}

void add_samples(const Result& result, ProfileWriter& profile) {
  for (const Peak* peak : peaks_of(result)) add_samples(*peak, !result.device_peaks.empty(), profile);
  for (const HeapHolder& row : result.heap ? result.heap->holders : std::vector<HeapHolder>()) {
    if (row.amount.bytes == 0) continue;
    profile.add({{{result.title}, {what_is_held(row)}, {name_in(row)}},
                 row.amount.count,
                 row.amount.bytes,
                 false,
                 {{"device", row.device}, {"role", kRoleNames.at(static_cast<std::size_t>(row.role))}}});
  }
  for (const Finding& finding : result.findings) {
    if (!is_about_growth(finding) || !finding.buffer) continue;
    const std::string holder = finding.holder ? finding.holder->path : "";
    const Stack path = finding.program
                           ? call_path_of({.python_stack = finding.program->python_stack, .stack = finding.stack})
                           : Stack{{result.title}, {holder}};
    profile.add(
        {path, 0, static_cast<std::int64_t>(finding.buffer->size_bytes.value_or(0)), true, {{"held_by", holder}}});
  }
}

std::string gzipped(std::string bytes) {
  constexpr int kWindowBitsForGzip = MAX_WBITS + 16;
  z_stream stream{};
  if (deflateInit2(&stream, Z_DEFAULT_COMPRESSION, Z_DEFLATED, kWindowBitsForGzip, MAX_MEM_LEVEL, Z_DEFAULT_STRATEGY) !=
      Z_OK)
    throw CannotCheck("there is no memory to compress the profile");
  std::string packed(deflateBound(&stream, bytes.size()), 0);
  stream.next_in = reinterpret_cast<Bytef*>(bytes.data());
  stream.avail_in = static_cast<uInt>(bytes.size());
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = static_cast<uInt>(packed.size());
  const int status = deflate(&stream, Z_FINISH);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  if (status != Z_STREAM_END) throw CannotCheck("could not compress the profile");
  return packed;
}

}  // namespace

std::string format_pprof(const Report& report) {
  const bool has_live = std::ranges::any_of(report.results, [](const Result& one) { return one.peak || one.heap; });
  const bool has_growth = std::ranges::any_of(
      report.results, [](const Result& one) { return std::ranges::any_of(one.findings, is_about_growth); });
  ProfileWriter profile(report, has_live, has_growth || !has_live);
  for (const Result& result : report.results) add_samples(result, profile);
  return gzipped(profile.bytes());
}

}  // namespace memprobe
