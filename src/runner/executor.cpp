#include "runner/executor.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/errors.h"
#include "core/names.h"
#include "core/numbers.h"
#include "probes/verdict.h"
#include "runner/follow_ups.h"
#include "runner/python_worker.h"
#include "runner/second_opinions.h"

namespace memprobe {
namespace {

constexpr std::uint64_t kUsualTensorAlignment = 64;

struct KnownMalloc {
  Words libraries;
  const char* package;
};

const std::map<std::string, KnownMalloc>& known_mallocs() {
  static const std::map<std::string, KnownMalloc> known{
      {"jemalloc", {{"libjemalloc.so.2", "libjemalloc.so"}, "libjemalloc2"}},
      {"tcmalloc", {{"libtcmalloc_minimal.so.4", "libtcmalloc.so.4", "libtcmalloc.so"}, "libtcmalloc-minimal4"}},
      {"mimalloc", {{"libmimalloc.so.2", "libmimalloc.so.3", "libmimalloc.so"}, "libmimalloc2.0"}}};
  return known;
}

bool has_findings(const Result& result) { return !result.findings.empty() || !result.expected_findings.empty(); }

const Finding& first_finding(const Result& result) {
  return result.findings.empty() ? result.expected_findings.at(0) : result.findings[0];
}

bool needs_torch(const Work& work) {
  const auto* align = std::get_if<AlignRequest>(&work);
  const auto* lock = std::get_if<LockRequest>(&work);
  return align != nullptr ? align->allocator == Allocator::torch : lock == nullptr || lock->method == PinMethod::torch;
}

}  // namespace

Executor::Executor(TorchEnvironment& torch, WorkerPool& workers, const RunOptions& options, const Settings& settings)
    : torch_(torch),
      workers_(workers),
      options_(options),
      settings_(settings),
      sanitizer_(workers.symbolizer(), settings) {}

WorkerSpec Executor::operator_spec(HeapWatch watch) {
  WorkerSpec spec{torch_.worker_setup(options_.threads, watch, settings_.gpu)};
  if (watch == HeapWatch::guard) spec.preloads = {helper_path("libmemprobe-guard.so")};
  const auto& extensions = spec.setup.extensions;
  const auto instrumented =
      std::find_if(extensions.begin(), extensions.end(), [](const Extension& one) { return one.instrumented; });
  if (settings_.watch == HeapWatch::asan) {
    if (instrumented == extensions.end()) {
      throw CannotCheck(
          "ASan sees only code that was built with -fsanitize=address, and no --load library was; valgrind and the "
          "guard heap need no special build");
    }
    add_asan(spec, torch_.asan_runtime());
  } else if (instrumented != extensions.end()) {
    throw CannotCheck(quote(instrumented->path) + " was built with -fsanitize=address, so it needs --sanitizer asan");
  }
  // On a GPU the guard heap serves only to count leaks, and the allocator keeps no statistics unless it caches.
  spec.setup.guard_bands = settings_.gpu && watch != HeapWatch::guard;
  if (settings_.gpu) spec.environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "";
  return spec;
}

/// The loader passes over a library that it cannot preload, so the worker is asked who serves its malloc.
Worker& Executor::allocator_worker(const Case& planned) {
  if (needs_torch(planned.work)) torch_.install(!planned.optional);
  const WorkerSetup setup = needs_torch(planned.work)
                                ? torch_.worker_setup(options_.threads, HeapWatch::none, settings_.gpu)
                                : WorkerSetup{.gpu = settings_.gpu.value_or(-1), .forks = false};
  if (planned.malloc.empty()) return workers_.get({setup});
  const auto known = known_mallocs().find(planned.malloc);
  const bool by_name = known != known_mallocs().end();
  std::error_code error;
  std::string serving;
  for (const std::string& library : by_name ? known->second.libraries : Words{planned.malloc}) {
    if (!by_name && !fs::exists(library, error)) throw CannotCheck("--malloc " + quote(library) + " does not exist");
    Worker& worker = workers_.get({setup, {library}});
    serving = worker.malloc_library();
    if (by_name ? fs::path(serving).filename().string().starts_with("lib" + planned.malloc)
                : fs::equivalent(serving, library, error)) {
      return worker;
    }
  }
  throw CannotCheck(
      fmt::format("--malloc {} did not take effect, and malloc is still served by {}; {}", planned.malloc, serving,
                  by_name ? fmt::format("install it (Debian: {}), or give its path", known->second.package)
                          : "it must be a shared library for this machine that defines malloc"));
}

Description Executor::describe(const std::string& operator_name) {
  // valgrind takes many seconds to start, which a typing error or `leak` need not wait for.
  const HeapWatch watch = settings_.watch == HeapWatch::valgrind ? HeapWatch::guard : settings_.watch;
  // The user's own library may be a build of torchvision, and then the installed one must stay out.
  if (torch_.has_user_libraries()) {
    Description description = operator_worker(watch).describe(operator_name);
    const std::string prefix = operator_name.substr(0, operator_name.find("::") + 2);
    const auto& known = description.known_names;
    if (description.schema ||
        std::any_of(known.begin(), known.end(), [&](const auto& name) { return name.starts_with(prefix); }))
      return description;
  }
  torch_.include_library_for(operator_name, watch);
  return operator_worker(watch).describe(operator_name);
}

Result Executor::run_once(const Case& planned, Request request, Worker& worker) {
  auto* operator_request = std::get_if<OperatorRequest>(&request);
  if (operator_request != nullptr) operator_request->trace = worker.fresh();
  const Limits limits = limits_for(planned, settings_);
  Settings settings = settings_;
  settings.max_memory_bytes = limits.max_memory_bytes;
  const auto started = Clock::now();
  Observation seen = worker.run(request, limits);
  if (operator_request != nullptr && seen.watch == HeapWatch::guard)
    look_into_slack(worker, *operator_request, limits, seconds_since(started), seen);
  if (operator_request != nullptr && seen.watch == HeapWatch::asan)
    name_overrun_tensor(worker, *operator_request, limits, seen);
  Result result = judge(planned, seen, settings);
  if (!planned.malloc.empty()) result.malloc = worker.malloc_library();

  const auto* evidence = std::get_if<OperatorEvidence>(&seen.evidence);
  const auto kind = has_findings(result) ? std::optional(first_finding(result).kind) : std::nullopt;
  placement_suspect_ =
      seen.watch == HeapWatch::guard && (kind == FindingKind::crash || kind == FindingKind::wrong_result ||
                                         (evidence != nullptr && evidence->placement_decides_throw));
  if ((has_findings(result) && program_of(planned.work) != nullptr) ||
      (evidence != nullptr && (evidence->worn || evidence->device_error)))
    worker.end_child();
  return result;
}

/// What goes wrong after other cases may be their doing, so it is run again in a new child.
Result Executor::run_confirmed(const Case& planned, const Request& request, HeapWatch watch) {
  const bool was_alone = operator_worker(watch).fresh();
  Result result = run_once(planned, request, operator_worker(watch));
  if (was_alone || (!has_findings(result) && result.status != Status::error)) return result;
  Result alone;
  for (int attempt = 0; attempt < 2; ++attempt) {
    operator_worker(watch).end_child();
    alone = run_once(planned, request, operator_worker(watch));
    if (has_findings(alone) || result.findings.empty()) return alone;
  }
  const Finding& finding = first_finding(result);
  alone.status = Status::error;
  alone.reason = fmt::format(
      "after other cases it showed {} ({}), but twice not when run alone: the fault needs an earlier call or a race",
      name_of(finding.kind), finding.message);
  return alone;
}

/// LibTorch aligns tensors to 64 bytes and a kernel may count on it, so it is blamed only if it fails that way too.
Result Executor::run_operator(const Case& planned, OperatorRequest request) {
  const HeapWatch watch = settings_.watch;
  Result result = run_confirmed(planned, request, watch);
  if (!placement_suspect_) return result;
  request.tensor_alignment_bytes = kUsualTensorAlignment;
  Result aligned = run_confirmed(planned, request, watch);
  if (aligned.status == Status::pass && !has_findings(aligned)) {
    aligned.notes.emplace_back(
        "it works only on tensors aligned to 64 bytes, as LibTorch's are, so a read of up to 63 bytes past one goes "
        "unseen");
  }
  return aligned;
}

Result Executor::run_leak(const Case& planned, const LeakRequest& request) {
  Result result = run_confirmed(planned, request, HeapWatch::guard);
  if (settings_.watch == HeapWatch::valgrind)
    result.notes.emplace_back("valgrind did not run: leak counts live bytes itself, whatever the --sanitizer");
  return result;
}

Result Executor::dispatch(const Case& planned) {
  if (const auto* request = std::get_if<OperatorRequest>(&planned.work)) return run_operator(planned, *request);
  if (const auto* request = std::get_if<LeakRequest>(&planned.work)) return run_leak(planned, *request);
  if (const auto* request = std::get_if<AlignRequest>(&planned.work))
    return run_once(planned, *request, allocator_worker(planned));
  if (const auto* request = std::get_if<LockRequest>(&planned.work))
    return run_once(planned, *request, allocator_worker(planned));
  const TorchInstall install = torch_.install(!planned.optional);
  if (settings_.gpu) torch_.require_cuda();
  return judge(
      planned,
      run_batch(std::get<BatchRequest>(planned.work), install, settings_.gpu, timeout_seconds(planned, settings_)),
      settings_);
}

Result Executor::run_one(const Case& planned) {
  Result result;
  try {
    if (const auto* why = std::get_if<Unrunnable>(&planned.work)) return not_run(planned, *why);
    if (planned.memory_bytes > settings_.max_memory_bytes) {
      throw CannotCheck(fmt::format("it needs {}, and --max-memory is {}", describe_size(planned.memory_bytes),
                                    describe_size(settings_.max_memory_bytes)));
    }
    result = dispatch(planned);
  } catch (const CannotCheck& error) {
    result = not_run(planned, {Status::error, error.what()});
  }
  if (needs_torch(planned.work)) result.torch = torch_.found().version;
  return result;
}

/// Where the sanitizer cannot vouch for a case, the weaker checks may still find a fault, but cannot give a pass.
void Executor::run_sanitized(const std::vector<Outcome*>& outcomes) {
  std::vector<const Case*> cases;
  cases.reserve(outcomes.size());
  for (const Outcome* outcome : outcomes) cases.push_back(&outcome->planned);
  std::vector<ComputeSanitizer::Sanitized> all;
  try {
    all = sanitizer_.run(cases, operator_spec(HeapWatch::none), torch_.install());
  } catch (const CannotCheck& error) {
    all.assign(cases.size(), {std::nullopt, error.what()});
  }
  for (std::size_t i = 0; i < outcomes.size(); ++i) {
    Result& result = outcomes[i]->result;
    result = all[i].seen ? judge(*cases[i], *all[i].seen, settings_) : run_one(*cases[i]);
    result.torch = torch_.found().version;
    if (all[i].seen || (result.status != Status::pass && result.status != Status::rejected)) continue;
    result.status = Status::error;
    result.reason =
        "the weaker checks (guard bands, device errors, the judge) found nothing; give --sanitizer none to accept them "
        "alone. " +
        all[i].obstacle;
  }
}

void Executor::run(const std::vector<Outcome*>& outcomes) {
  std::vector<Outcome*> to_sanitize;
  for (Outcome* outcome : outcomes) {
    const Case& planned = outcome->planned;
    if (sanitizes_gpu() && std::holds_alternative<OperatorRequest>(planned.work) &&
        planned.memory_bytes <= settings_.max_memory_bytes) {
      to_sanitize.push_back(outcome);
    } else {
      outcome->result = run_one(planned);
    }
  }
  if (!to_sanitize.empty()) run_sanitized(to_sanitize);
}

}  // namespace memprobe
