#include "supervisor/engine/worker_runner.h"

#include <fmt/format.h>

#include <algorithm>
#include <cassert>

#include "common/base/errors.h"
#include "supervisor/detectors/compute_sanitizer/sanitized_program.h"
#include "supervisor/libtorch/python_worker.h"
#include "supervisor/process/interrupt.h"
#include "supervisor/program/both_sides.h"
#include "supervisor/program/simulation/fit_task.h"
#include "supervisor/verdict/diagnose.h"

namespace memprobe {
namespace {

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

/// The loader passes over a library that it cannot preload, so the worker is asked who serves its malloc.
WorkerSpec with_malloc(WorkerSpec spec, const std::string& malloc, WorkerPool& pool) {
  const auto known = known_mallocs().find(malloc);
  const bool by_name = known != known_mallocs().end();
  std::error_code error;
  std::string serving;
  for (const std::string& library : by_name ? known->second.libraries : Words{malloc}) {
    if (!by_name && !fs::exists(library, error)) throw CannotCheck("--malloc " + quote(library) + " does not exist");
    spec.preloads = {library};
    serving = pool.get(spec).malloc_library();
    if (by_name ? fs::path(serving).filename().string().starts_with("lib" + malloc)
                : fs::equivalent(serving, library, error))
      return spec;
  }
  throw CannotCheck(
      fmt::format("--malloc {} did not take effect, and malloc is still served by {}; {}", malloc, serving,
                  by_name ? fmt::format("install it (Debian: {}), or give its path", known->second.package)
                          : "it must be a shared library for this machine that defines malloc"));
}

}  // namespace

WorkerRunner::WorkerRunner(TorchEnvironment& torch, Detector& detector, SharedWorkers& shared, unsigned jobs,
                           int threads, std::optional<int> gpu)
    : torch_(torch), detector_(detector), shared_(shared), threads_(threads), gpu_(gpu), jobs_(jobs) {}

WorkerPool& WorkerRunner::pool_of(Job& job) {
  if (&job == &jobs_.front()) return shared_.first_job;
  if (!job.own_pool) job.own_pool = std::make_unique<WorkerPool>(shared_.symbolizer);
  return *job.own_pool;
}

void WorkerRunner::start(std::size_t lane, Attempt attempt) {
  Job& job = job_of(lane);
  job.queue.push_back(std::move(attempt));
  job.lanes.push_back(lane);
}

void WorkerRunner::drop_process(std::size_t lane) { pool_of(job_of(lane)).drop_latest_child(); }

void WorkerRunner::finish() {
  detector_.finish();
  shared_.first_job.drop_children();
  for (Job& job : jobs_) job.own_pool.reset();
}

std::vector<CaseRunner::Finished> WorkerRunner::wait() {
  std::vector<Finished> finished;
  throw_if_interrupted();
  for (;;) {
    Wakeup wakeup;
    for (Job& job : jobs_) {
      advance(job, finished);
      if (job.task) wakeup.add(job.task->wakeup());
    }
    if (!finished.empty()) return finished;
    assert(wakeup.deadline != Clock::time_point::max());
    wait_for(wakeup);
  }
}

void WorkerRunner::advance(Job& job, std::vector<Finished>& finished) {
  if (job.lanes.empty()) return;
  std::optional<std::vector<Observation>> all;
  try {
    if (!job.task) job.task = start_task(job);
    all = job.task->advance();
  } catch (const CannotCheck& error) {
    if (!job.task) job.queue.pop_front();
    all.emplace(job.lanes.size() - job.queue.size(), Observation{.evidence = error.trouble()});
  }
  if (!all) return;
  job.task.reset();
  for (Observation& seen : *all) {
    finished.push_back({job.lanes.front(), std::move(seen)});
    job.lanes.pop_front();
  }
}

/// Takes the task's attempts from the queue, unless it throws.
std::unique_ptr<Task> WorkerRunner::start_task(Job& job) {
  const Attempt& attempt = job.queue.front();
  WorkerPool& pool = pool_of(job);
  if (std::holds_alternative<OperatorRequest>(attempt.work))
    return detector_.start(job.queue, plain_spec(), torch_, pool);
  if (needs_torch(attempt.work)) torch_.install(attempt.planned->rules.origin != Origin::extra);
  std::unique_ptr<Task> task;
  if (const auto* batch = std::get_if<BatchRequest>(&attempt.work)) {
    if (gpu_) torch_.require_cuda();
    const std::string& type = torch_.back_end();
    task = start_batch(*batch, attempt.limits, torch_.install(),
                       gpu_ ? fmt::format("{}:{}", type.empty() ? "cuda" : type, *gpu_) : "cpu",
                       type.empty() ? Words() : torch_.modules(), shared_.symbolizer);
  } else if (const auto* program = std::get_if<ProgramRequest>(&attempt.work); program != nullptr && program->fit) {
    task = start_fit(*program, shared_.symbolizer);
  } else if (program != nullptr) {
    ProgramRequest request = *program;
    if (request.own_script) request.command.insert(request.command.begin(), python_of(torch_.install()));
    const News news = [this, planned = attempt.planned](const Observation& so_far) { on_news(*planned, so_far); };
    const auto start = request.options.side == Side::both ? start_both_sides : start_program;
    task = request.options.under_sanitizer() ? start_sanitized_program(request, news)
                                             : start(request, shared_.symbolizer, news);
  } else if (std::holds_alternative<LeakRequest>(attempt.work)) {
    WorkerSpec spec = plain_spec();
    detector_.count_bytes(spec, torch_);
    task = std::make_unique<WorkerTask>(attempt, spec, pool);
  } else {
    task = std::make_unique<WorkerTask>(attempt, allocator_spec(*attempt.planned, pool), pool);
  }
  job.queue.pop_front();
  return task;
}

WorkerSpec WorkerRunner::plain_spec() {
  WorkerSpec spec = torch_.worker_spec(threads_, gpu_);
  for (const Extension& extension : spec.setup.extensions) {
    if (extension.instrumented && !detector_.traits().runs_asan_code)
      throw CannotCheck(quote(extension.path) + " was built with -fsanitize=address, so it needs --sanitizer asan");
  }
  return spec;
}

WorkerSpec WorkerRunner::allocator_spec(const Case& planned, WorkerPool& pool) {
  if (!torch_.back_end().empty()) {  // its worker takes seconds to start, so one serves all probes
    WorkerSpec spec = plain_spec();
    detector_.count_bytes(spec, torch_);
    return spec;
  }
  WorkerSpec spec = needs_torch(planned.work) ? torch_.worker_spec(threads_, gpu_)
                                              : WorkerSpec{{.gpu = gpu_.value_or(-1), .forks = false}};
  if (!planned.launch.malloc.empty()) spec = with_malloc(spec, planned.launch.malloc, pool);
  const auto* align = std::get_if<AlignRequest>(&planned.work);
  if (align == nullptr || align->allocator != Allocator::executorch) return spec;
  Words& libraries = executorch_libraries_[planned.launch.executorch];
  if (libraries.empty()) {
    const ExecuTorchInstall install = find_executorch(planned.launch.executorch);
    libraries = {install.library, shared_.libraries.get(executorch_recipe(install))};
  }
  spec.preloads.insert(spec.preloads.end(), libraries.begin(), libraries.end());
  add_guard_heap(spec);
  return spec;
}

Description WorkerRunner::describe(const std::string& operator_name) {
  auto [entry, is_new] = descriptions_.try_emplace(operator_name);
  try {
    if (is_new) entry->second = look_up(operator_name);
  } catch (const CannotCheck& error) {
    entry->second = error.trouble();
  }
  if (const auto* trouble = std::get_if<Trouble>(&entry->second)) throw CannotCheck(*trouble);
  Description description = std::get<Description>(entry->second);
  std::get<Description>(entry->second).known_names.clear();  // thousands of names, wanted for one message only
  return description;
}

const std::vector<ListedOperator>& WorkerRunner::list_operators() {
  const std::size_t extensions = plain_spec().setup.extensions.size();
  if (operators_.empty() || extensions != listed_extensions_) operators_ = ask_worker("").operators;
  listed_extensions_ = extensions;
  return operators_;
}

Catalog WorkerRunner::catalog() {
  return {[this](const std::string& name) { return describe(name); },
          [this]() -> const std::vector<ListedOperator>& { return list_operators(); }};
}

Description WorkerRunner::look_up(const std::string& operator_name) {
  // The user's own library may be a build of torchvision, and then the installed one must stay out.
  if (torch_.has_user_libraries()) {
    Description description = ask_worker(operator_name);
    const std::string prefix = operator_name.substr(0, operator_name.find("::") + 2);
    const auto& known = description.known_names;
    if (description.schema ||
        std::any_of(known.begin(), known.end(), [&](const auto& name) { return name.starts_with(prefix); }))
      return description;
  }
  torch_.include_library_for(operator_name, detector_.traits().runs_asan_code);
  return ask_worker(operator_name);
}

Description WorkerRunner::ask_worker(const std::string& operator_name) {
  const auto idle = std::find_if(jobs_.begin(), jobs_.end(), [](const Job& job) { return !job.task; });
  assert(idle != jobs_.end());
  WorkerSpec spec = plain_spec();
  // The worker goes on to run the cases, unless a typing error or `leak` would have to wait long for that one.
  detector_.traits().slow_to_start ? detector_.count_bytes(spec, torch_) : detector_.watch_calls(spec, torch_);
  WorkerHandle& worker = pool_of(*idle).get(spec);
  // Loading LibTorch takes as long as hundreds of small cases, so the other jobs do it at the same time.
  for (Job& job : jobs_) {
    if (worker.loading() && !job.task && !detector_.traits().slow_to_start) pool_of(job).get(spec);
  }
  Observation seen = worker.run(DescribeRequest{operator_name}, {});
  if (auto* description = std::get_if<Description>(&seen.evidence)) return std::move(*description);
  if (const auto* trouble = std::get_if<Trouble>(&seen.evidence)) throw CannotCheck(*trouble);
  throw CannotCheck(
      "the worker " +
      describe_ending(seen, "while it looked up " + (operator_name.empty() ? "the operators" : operator_name)));
}

}  // namespace memprobe
