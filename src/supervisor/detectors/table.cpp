#include "supervisor/detectors/table.h"

#include <algorithm>

#include "common/base/errors.h"
#include "common/base/names.h"
#include "supervisor/detectors/asan/asan_detector.h"
#include "supervisor/detectors/compute_sanitizer/compute_sanitizer.h"
#include "supervisor/detectors/guard/guard_detector.h"
#include "supervisor/detectors/valgrind/valgrind_detector.h"

namespace memprobe {
namespace {

using MakeDetector = std::unique_ptr<Detector> (*)(const Settings&);

struct DetectorRow {
  Sanitizer sanitizer;
  const char* name;
  MakeDetector on_cpu;  ///< null where it does not work
  MakeDetector on_gpu;
  bool takes_tool = false;
};

std::unique_ptr<Detector> make_no_detector(const Settings& /*settings*/) {
  return std::make_unique<Detector>(DetectorTraits{.summary = "no memory checks"});
}

/// The first row is the default.
constexpr std::array kDetectors{
    DetectorRow{Sanitizer::automatic, "auto", make_guard_detector, make_compute_sanitizer},
    DetectorRow{Sanitizer::guard, "guard", make_guard_detector, nullptr},
    DetectorRow{Sanitizer::valgrind, "valgrind", make_valgrind_detector, nullptr},
    DetectorRow{Sanitizer::asan, "asan", make_asan_detector, nullptr},
    DetectorRow{Sanitizer::compute_sanitizer, "compute-sanitizer", nullptr, make_compute_sanitizer, true},
    DetectorRow{Sanitizer::none, "none", make_no_detector, make_guard_band_detector},
};

const DetectorRow& row_of(const Settings& settings) {
  return *std::find_if(kDetectors.begin(), kDetectors.end(),
                       [&](const DetectorRow& row) { return row.sanitizer == settings.sanitizer; });
}

MakeDetector maker_of(const DetectorRow& row, const Settings& settings) {
  const MakeDetector make = settings.gpu ? row.on_gpu : row.on_cpu;
  return make != nullptr ? make : maker_of(kDetectors[0], settings);
}

}  // namespace

Words sanitizer_names() {
  Words names;
  for (const DetectorRow& row : kDetectors) names.emplace_back(row.name);
  return names;
}

void set_sanitizer(const std::string& text, Settings& settings) {
  const auto colon = text.find(':');
  const DetectorRow& row = kDetectors.at(parse_choice(text.substr(0, colon), sanitizer_names()));
  if (colon != std::string::npos && !row.takes_tool) throw UsageError("only compute-sanitizer takes a tool after ':'");
  settings.sanitizer = row.sanitizer;
  settings.tool = static_cast<SanitizerTool>(
      colon == std::string::npos ? 0 : parse_choice(text.substr(colon + 1), sanitizer_tool_names()));
}

void check_sanitizer_fits_devices(const Settings& settings) {
  const DetectorRow& row = row_of(settings);
  const std::string option = std::string("--sanitizer ") + row.name;
  const bool cpu_only = settings.devices == Words{"cpu"};
  const auto is_cuda = [](const std::string& device) { return device.starts_with("cuda"); };
  const bool has_cuda = std::ranges::any_of(settings.devices, is_cuda);
  if (row.on_gpu == nullptr && (row.sanitizer == Sanitizer::guard ? has_cuda : !cpu_only))
    throw UsageError(option + " watches the CPU only; auto picks one for each --device");
  if (row.on_cpu == nullptr && !has_cuda) throw UsageError(option + " needs --device cuda");
}

std::unique_ptr<Detector> make_detector(const Settings& settings) {
  return (settings.on_back_end() ? make_back_end_detector : maker_of(row_of(settings), settings))(settings);
}

std::string sanitizer_option(const Settings& settings) {
  const DetectorRow& row = row_of(settings);
  if (settings.on_back_end()) return row.sanitizer == Sanitizer::none ? row.name : "";
  if (settings.gpu && settings.tool != SanitizerTool::memcheck) return row.name + (":" + name_of(settings.tool));
  return maker_of(row, settings) == maker_of(kDetectors[0], settings) ? "" : row.name;
}

}  // namespace memprobe
