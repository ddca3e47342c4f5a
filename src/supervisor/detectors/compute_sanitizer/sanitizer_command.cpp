#include "supervisor/detectors/compute_sanitizer/sanitizer_command.h"

#include <fmt/format.h>
#include <unistd.h>

#include "common/base/errors.h"
#include "common/base/names.h"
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

/// Without this option, a Python frame has only the last name of its file.
bool can_keep_paths(const std::string& sanitizer) {
  constexpr double kHelpSeconds = 20;
  return run_to_end({{sanitizer, "--help"}}, kHelpSeconds).output.find("--strip-paths") != std::string::npos;
}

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

/// But for the last, these flags keep their form from CUDA 11 to 13.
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
  if (use == SanitizerUse::program && can_keep_paths(sanitizer)) add("--strip-paths", "no");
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
