#include "supervisor/detectors/valgrind/valgrind_detector.h"

#include <fmt/format.h>

#include "common/base/errors.h"
#include "supervisor/detectors/valgrind/valgrind_log.h"

namespace memprobe {
namespace {

class ValgrindDetector final : public Detector {
 public:
  ValgrindDetector()
      : Detector({.checks = {"valgrind", "input-hash"},
                  .summary = "valgrind",
                  .slowdown = 30,
                  .allowance_bytes = 1024 * kMiB,
                  .memory_overhead = 0.25,
                  .slow_to_start = true,
                  .leak_note = "valgrind did not run: leak counts live bytes itself, whatever the --sanitizer"}) {}

  void watch_calls(WorkerSpec& spec, TorchEnvironment& torch) override {
    if (!find_program("valgrind"))
      throw CannotCheck(Obstacle::detector_failed, "valgrind is not on the PATH; install it, or leave --sanitizer out");
    spec.setup.watch = Sanitizer::valgrind;
    spec.environment.insert({{"OMP_WAIT_POLICY", "passive"}, {"LD_PRELOAD", ""}});
    // VALGRIND_OPTS and .valgrindrc could silence it. The worker's private `operator new` must keep calling malloc, or
    // valgrind would replace only some of its forms. A red zone of 128 bytes keeps an overrun with its own block.
    spec.tool = {"valgrind",
                 "--command-line-only=yes",
                 "--tool=memcheck",
                 "--quiet",
                 "--xml=yes",
                 fmt::format("--xml-file={}/%p.xml", kToolFolder),
                 "--leak-check=no",
                 "--show-leak-kinds=none",
                 "--error-limit=no",
                 "--num-callers=40",
                 "--read-inline-info=no",
                 "--redzone-size=128",
                 "--soname-synonyms=somalloc=nouserintercepts",
                 "--fair-sched=try",
                 "--vgdb=no"};
    // The log's reader needs origins to tell a harmless branch in LibTorch, which only another library's call can
    // cause.
    if (torch.has_user_libraries()) spec.tool.emplace_back("--track-origins=yes");
  }

 private:
  /// The worker has seen valgrind catch its planted reads, and finding them here proves the way from valgrind to us. A
  /// child is replaced after a fault, so every other error in its log is this case's.
  void read_log(const WorkerHandle& worker, Observation& seen) const override {
    constexpr std::size_t kMaxFaults = 32;
    ValgrindLog log = parse_valgrind_log(
        read_file(worker.tool_folder() / fmt::format("{}.xml", worker.child_pid()), 64 * kMiB).value_or(""));
    // An access that ends the process is told by its signal.
    if (!log.faults.empty() && !seen.faults.empty() && seen.faults[0].record.has_address &&
        log.faults.back().block.serial == 0 && log.faults.back().kind == FaultKind::access)
      log.faults.pop_back();
    log.faults.resize(std::min(log.faults.size(), kMaxFaults));
    const std::vector<Fault> logged = worker.named(log.faults);
    seen.faults.insert(seen.faults.begin(), logged.begin(), logged.end());
    if (!std::holds_alternative<OperatorEvidence>(seen.evidence) || !seen.faults.empty()) return;
    if (!log.unexplained.empty())
      seen.evidence =
          Trouble{Obstacle::detector_failed, "valgrind reported an error that was not understood: " + log.unexplained};
    if (!log.saw_proof)
      seen.evidence = Trouble{Obstacle::detector_failed,
                              "valgrind's log lacks the faults that were planted to prove it; is TMPDIR full?"};
  }
};

}  // namespace

std::unique_ptr<Detector> make_valgrind_detector(const Settings& /*settings*/) {
  return std::make_unique<ValgrindDetector>();
}

}  // namespace memprobe
