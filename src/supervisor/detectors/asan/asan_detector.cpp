#include "supervisor/detectors/asan/asan_detector.h"

#include <sys/utsname.h>

#include <algorithm>

#include "common/base/errors.h"

namespace memprobe {
namespace {

/// The runtime among `linked`, else the compiler's own, as clang links none into a shared library.
std::string find_asan_runtime(const std::set<std::string>& linked) {
  utsname system{};
  uname(&system);
  Words names{std::string("libclang_rt.asan-") + system.machine + ".so", "libclang_rt.asan.so", "libasan.so"};
  for (const std::string& name : linked) {
    if (name.starts_with("libasan.so") || name.starts_with("libclang_rt.asan")) names = {name};
  }
  for (const std::string& name : names) {
    for (Words command : {compiler_command(), Words{"clang"}}) {
      if (command.empty() || !find_program(command[0])) continue;
      command.push_back("-print-file-name=" + name);
      const fs::path path = trim(run_to_end({.arguments = command}, 60).output);
      std::error_code ignored;
      if (path.is_absolute() && fs::exists(path, ignored)) return path;
    }
  }
  return names.back();  // for the loader to find
}

class AsanDetector final : public Detector {
 public:
  AsanDetector()
      : Detector({.checks = {"asan", "fill-pattern", "input-hash"},
                  .summary = "ASan",
                  .slowdown = 3,
                  .allowance_bytes = 1024 * kMiB,
                  .memory_overhead = 0.25,
                  .runs_asan_code = true}) {}

  void watch_calls(WorkerSpec& spec, TorchEnvironment& torch) override {
    spec.setup.watch = Sanitizer::asan;
    preload_runtime(spec, torch);
  }

  void count_bytes(WorkerSpec& spec, TorchEnvironment& torch) override {
    add_guard_heap(spec);
    preload_runtime(spec, torch);
    // The quarantine would look like growing mappings.
    spec.environment["ASAN_OPTIONS"] += ":quarantine_size_mb=0:thread_local_quarantine_size_kb=0";
  }

  /// ASan ends a call at its fault, so this lets the call finish once, to learn which output the tensor becomes.
  [[nodiscard]] std::optional<Attempt> follow_up(const Attempt& first, const Observation& seen,
                                                 int done) const override {
    if (done != 0 || seen.faults.empty() || !seen.process.alone) return std::nullopt;
    const BlockRecord& block = seen.faults[0].record.block;
    if (!block.tensor || block.freed || block.name[0] != 0 || seen.block_names.contains(block.serial))
      return std::nullopt;
    Attempt spared = first;
    std::get<OperatorRequest>(spared.work).spared_serial = block.serial;
    return spared;
  }

  void merge(const Attempt& /*follow_up*/, Observation&& more, Observation& seen) const override {
    seen.block_names.merge(more.block_names);
  }

 private:
  /// What ASan prints about a bad free is the end of its legend, and says nothing that the finding does not.
  void read_log(const WorkerHandle& /*worker*/, Observation& seen) const override {
    if (!seen.faults.empty() && seen.faults.back().record.kind == FaultKind::invalid_free)
      seen.process.output_tail.clear();
  }

  void preload_runtime(WorkerSpec& spec, TorchEnvironment& torch) {
    const auto& extensions = spec.setup.extensions;
    if (std::none_of(extensions.begin(), extensions.end(), [](const Extension& one) { return one.instrumented; })) {
      throw CannotCheck(
          Obstacle::detector_failed,
          "ASan sees only code that was built with -fsanitize=address, and no --load library was; valgrind and the "
          "guard heap need no special build");
    }
    if (runtime_.empty()) runtime_ = find_asan_runtime(torch.linked_libraries());
    // ASan binds the C++ runtime's functions when it starts, so LibTorch's first library comes along to bring that.
    spec.preloads = {runtime_, torch.install().library("libc10.so")};
    // LibTorch is not instrumented, so the checks that need every library to be are off.
    spec.environment["ASAN_OPTIONS"] =
        "verify_asan_link_order=0:detect_leaks=0:detect_odr_violation=0:detect_container_overflow=0:"
        "new_delete_type_mismatch=0:allocator_may_return_null=1:symbolize=0:halt_on_error=0:suppress_equal_pcs=0:"
        "detect_stack_use_after_return=1:redzone=128:handle_segv=0:handle_sigbus=0:handle_sigfpe=0:use_sigaltstack=0";
    spec.fixed_addresses = true;
  }

  std::string runtime_;
};

}  // namespace

std::unique_ptr<Detector> make_asan_detector(const Settings& /*settings*/) { return std::make_unique<AsanDetector>(); }

}  // namespace memprobe
