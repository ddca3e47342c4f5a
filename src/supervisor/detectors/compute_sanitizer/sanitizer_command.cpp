#include "supervisor/detectors/compute_sanitizer/sanitizer_command.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstring>

#include "common/base/errors.h"
#include "common/base/names.h"
#include "common/base/numbers.h"
#include "memprobe/program.h"
#include "supervisor/process/process.h"

namespace memprobe {
namespace {

constexpr const char* kSanitizerName = "compute-sanitizer";

/// The wheels before 13.4.92 have no launcher, no program, or no right to run it.
bool is_incomplete_wheel(const fs::path& wheel) {
  std::error_code ignored;
  return fs::exists(wheel / "bin" / kSanitizerName, ignored) || fs::exists(wheel / kSanitizerName, ignored) ||
         wheel.filename() == "cuda_sanitizer_api";
}

std::string answer_of(const std::string& sanitizer, const char* option) {
  constexpr double kHelpSeconds = 20;
  return run_to_end({{sanitizer, option}}, kHelpSeconds).output;
}

/// From NVIDIA's release notes.
struct KnownFlaw {
  std::pair<int, int> mended_in;
  std::optional<SanitizerTool> tool;
  const char* text;
};

constexpr std::array kKnownFlaws{
    KnownFlaw{{2026, 2}, SanitizerTool::memcheck, "does not check TMA loads"},
    KnownFlaw{{2026, 3}, std::nullopt, "may give wrong Python lines, or crash as it reads them"},
    KnownFlaw{{2026, 3}, SanitizerTool::initcheck, "may destroy the context as it reports"},
    KnownFlaw{{2026, 4}, SanitizerTool::memcheck, "may take the zero fill of cp.async for a fault"},
};

}  // namespace

std::string find_sanitizer(const std::vector<fs::path>& package_folders) {
  std::vector<fs::path> places{kSanitizerName, environment_variable("CUDA_HOME") + "/bin/" + kSanitizerName,
                               fs::path("/usr/local/cuda/bin") / kSanitizerName};
  std::string incomplete;
  for (const fs::path& packages : package_folders) {
    places.push_back((packages / "../../../bin" / kSanitizerName).lexically_normal());  // where conda puts it
    std::error_code ignored;
    for (const fs::path& wheel : fs::directory_iterator(packages / "nvidia", ignored)) {
      places.push_back(wheel / kSanitizerName / kSanitizerName);
      if (is_incomplete_wheel(wheel))
        incomplete = ", and the wheel in " + quote(wheel.string()) + " has no working copy";
    }
  }
  for (const fs::path& place : places) {
    if (auto program = find_program(place)) return *program;
  }
  throw CannotCheck(Obstacle::detector_failed,
                    "compute-sanitizer is not on the PATH, in CUDA_HOME or beside torch" + incomplete +
                        "; install the CUDA Toolkit, conda-forge's cuda-sanitizer-api or, for a CUDA 13 driver, "
                        "pip install 'nvidia-cuda-sanitizer-api>=13.4.92'");
}

std::string flaws_of_version(const std::string& banner, SanitizerTool tool) {
  const std::size_t start = banner.find("Version ");
  const Words numbers =
      split(banner.substr(start == std::string::npos ? banner.size() : start + std::strlen("Version ")), '.');
  if (numbers.size() < 2 || !read_integer(numbers[0]) || !read_integer(numbers[1])) return "";
  const std::pair version(static_cast<int>(read_integer(numbers[0]).value_or(0)),
                          static_cast<int>(read_integer(numbers[1]).value_or(0)));
  Words flaws;
  for (const KnownFlaw& flaw : kKnownFlaws) {
    if (version < flaw.mended_in && flaw.tool.value_or(tool) == tool) flaws.emplace_back(flaw.text);
  }
  return flaws.empty() ? ""
                       : fmt::format("compute-sanitizer {}.{} {}; 2026.4 does not", version.first, version.second,
                                     join(flaws, ", and "));
}

std::string flaws_of_sanitizer(const std::string& sanitizer, SanitizerTool tool) {
  static std::map<std::string, std::string> banners;
  if (!banners.contains(sanitizer)) banners[sanitizer] = answer_of(sanitizer, "--version");
  return flaws_of_version(banners[sanitizer], tool);
}

/// But for the last two, these flags keep their form from CUDA 11 to 13.
Words sanitizer_command(const std::string& sanitizer, SanitizerTool tool, SanitizerUse use,
                        const std::string& log_path) {
  Words command{sanitizer, "--tool", name_of(tool), "--log-file", log_path};
  const auto add = [&](const char* option, const std::string& value) {
    command.insert(command.end(), {option, value});
  };
  add("--target-processes", use == SanitizerUse::program ? "all" : "application-only");
  add("--launch-timeout", use == SanitizerUse::program ? "0" : "300");
  if (tool == SanitizerTool::memcheck) {
    add("--report-api-errors", "no");  // LibTorch makes calls that it expects to fail
    add("--padding", "4096");          // or an overrun could land in the next allocation unseen
  }
  if (use != SanitizerUse::batch) {
    add("--destroy-on-device-error", "kernel");
    add("--print-limit", std::to_string(kMostSanitizerReports));
  }
  const std::string help = use == SanitizerUse::program ? answer_of(sanitizer, "--help") : "";
  // Without these, a Python frame has only the last name of its file, and an eleventh process waits for ever.
  for (const auto& [option, value] : {std::pair("--strip-paths", "no"), {"--max-connections", "256"}}) {
    if (help.find(option) != std::string::npos) add(option, value);
  }
  return command;
}

std::map<std::string, std::string> environment_without_caching() {
  return {{kNoCachingVariable, "1"}, {"PYTORCH_CUDA_ALLOC_CONF", ""}, {"PYTORCH_ALLOC_CONF", ""}};
}

void keep_sanitizer_log(const fs::path& log) {
  const fs::path folder = environment_variable("MEMPROBE_KEEP_LOGS");
  std::error_code error;
  if (folder.empty() || !fs::exists(log, error)) return;
  static int kept = 0;
  fs::create_directories(folder, error);
  fs::copy_file(log, folder / fmt::format("sanitizer-{}-{:04}.log", getpid(), ++kept), error);
  if (error) fmt::print(stderr, "memprobe: cannot keep a log in {}: {}\n", quote(folder.string()), error.message());
}

std::string describe_sanitizer_text(const std::string& text) {
  return trim(text).empty() ? "it wrote nothing" : "it wrote:\n" + abbreviate(trim(text), 2000);
}

}  // namespace memprobe
