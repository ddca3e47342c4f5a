// The worker loads its libraries once and then forks a child for each pair of sockets that the supervisor sends. A
// child runs cases until its socket closes or it dies. The worker itself runs no operator, so it has no threads to lose
// in a fork.

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "common/base/errors.h"
#include "common/base/loaded_malloc.h"
#include "common/protocol/channel.h"
#include "common/protocol/wire.h"
#include "in_process/guard/fault_handler.h"
#include "in_process/worker/allocators/allocators.h"
#include "in_process/worker/allocators/loaders.h"
#include "in_process/worker/allocators/page_lock.h"
#include "in_process/worker/cuda/gpu_memory.h"
#include "in_process/worker/device/back_end_memory.h"
#include "in_process/worker/heaps/proofs.h"
#include "in_process/worker/leak/leak_run.h"
#include "in_process/worker/loading.h"
#include "in_process/worker/operator/checked_run.h"
#include "in_process/worker/thread_limit.h"

namespace memprobe {
namespace {

/// What Python does for a worker that it has loaded, in back_end.py.
struct Host {
  pid_t (*fork)() = ::fork;
  /// Starts a device as Python's first tensor on it does. If that fails, it writes why.
  void (*start_device)(const char* name, char* failure, std::size_t room_bytes) = nullptr;
};

/// Answers one child's requests.
class Server {
 public:
  Server(Context context, const Loaded& loaded, Host host)
      : context_(std::move(context)), loaded_(loaded), setup_(loaded.setup), host_(host) {}

  /// Starting is no case's fault, so a heartbeat starts the case's clock once that is done.
  Evidence answer(const Request& request) {
    if (!std::holds_alternative<DescribeRequest>(request)) {
      if (setup_.gpu >= 0 && context_.accelerator == nullptr) start_device();
      if (std::holds_alternative<OperatorRequest>(request) && !proven_) prove_detectors();
      context_.send(Heartbeat{});
    }
    return std::visit(*this, request);
  }

  Evidence operator()(const AlignRequest& request) const {
    if (request.allocator == Allocator::executorch) return sample_loader(context_, request);
    if (back_end_) return sample_back_end_allocator(context_, request);
    return gpu_ ? sample_gpu_allocator(context_, request) : sample_allocator(context_, request);
  }
  Evidence operator()(const LockRequest& request) const {
    if (request.method == PinMethod::copies) return check_copies(context_, request);
    if (back_end_) return pin_for_back_end(context_, request);
    return gpu_ ? Evidence(pin_for_gpu(context_, request)) : lock_pages(request);
  }
  Evidence operator()(const ListGpusRequest& /*request*/) const { return list_gpus(); }
  Evidence operator()(const ProofRequest& request) const {
    gpu_->run_proof_kernel(request);
    return ProofRan{};
  }
  Evidence operator()(const DescribeRequest& request) const {
    if (request.name.empty()) return Description{.operators = loaded_.list_operators()};
    Description description = context_.torch->describe(request.name);
    description.user_operators = loaded_.user_operators;
    description.idle_libraries = loaded_.idle_libraries();
    return description;
  }
  Evidence operator()(const LeakRequest& request) const {
    Context counting = context_;
    counting.counts_threads = true;
    counting.band_bytes = 0;
    return run_leak(counting, request);
  }
  Evidence operator()(const OperatorRequest& request) const {
    loaded_.require_watched(request.program);
    return run_checked(context_, request);
  }

 private:
  std::unique_ptr<BackEnd> open_back_end() const {
    const std::string name = setup_.back_end + ":" + std::to_string(setup_.gpu);
    std::array<char, 2048> failure{};
    host_.start_device(name.c_str(), failure.data(), failure.size() - 1);
    if (failure[0] != 0) throw CannotCheck(name + " does not start: " + failure.data());
    return std::make_unique<BackEnd>(*context_.torch, name, setup_.gpu);
  }

  void prove_detectors() {
    if (context_.heap.api != nullptr) prove_heap_watch(context_);
    if (back_end_) back_end_->prove_copies();
    if (back_end_ && context_.heap.guard != nullptr) guard_only_users_of_libtorch(*context_.heap.guard);
    proven_ = true;
  }

  void start_device() {
    if (setup_.back_end.empty()) gpu_ = open_gpu(setup_.gpu);
    if (!setup_.back_end.empty()) back_end_ = open_back_end();
    try {
      if (context_.torch != nullptr) static_cast<void>(context_.torch->allocate(1, setup_.gpu));
    } catch (const CannotCheck& error) {
      throw CannotCheck(Obstacle::failed, error.what());  // whatever the reason, it is not the case's input
    }
    context_.gpu = gpu_.get();
    context_.back_end = back_end_.get();
    context_.accelerator = gpu_ ? static_cast<Accelerator*>(gpu_.get()) : back_end_.get();
    context_.band_bytes = setup_.guard_bands ? kBandBytes : 0;
    context_.copies_are_watched = setup_.copies_are_watched;
  }

  Context context_;
  const Loaded& loaded_;
  const WorkerSetup& setup_;
  Host host_;
  std::unique_ptr<Gpu> gpu_;
  std::unique_ptr<BackEnd> back_end_;
  bool proven_ = false;
};

Trouble trouble_in_flight() {
  try {
    throw;
  } catch (const CannotCheck& error) {
    return error.trouble();
  } catch (const std::bad_alloc&) {
    return {Obstacle::over_budget, "the worker ran out of memory"};
  } catch (const std::exception& error) {
    return {Obstacle::failed, error.what()};
  }
}

[[noreturn]] void serve(const Loaded& loaded, Host host, ChildSockets sockets) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  Channel channel(std::move(sockets[0]));
  if (loaded.heap.guard != nullptr) {
    loaded.heap.guard->report_faults_to(sockets[1].get());
  } else {
    install_fault_handler(sockets[1].get(), nullptr);
  }
  const auto torch = loaded.adapter != nullptr ? std::optional(LibTorch(*loaded.adapter)) : std::nullopt;
  const Context context{loaded.heap, torch ? &*torch : nullptr, [&, self = getpid()](const Message& message) {
                          if (getpid() != self || !channel.send(encode(message))) _exit(EXIT_FAILURE);
                        }};
  on_refused_thread(context.send);
  if (torch) torch->api().set_threads(loaded.setup.threads);
  Server server(context, loaded, host);
  while (const auto bytes = channel.receive()) {
    try {
      context.send(server.answer(decode_request(*bytes)));
    } catch (const std::exception&) {
      context.send(trouble_in_flight());
    }
  }
  _exit(EXIT_SUCCESS);
}

/// No core dumps for faults that are looked for, and first in line when the machine runs out of memory.
void limit_damage_of_a_crash() {
  const rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  const UniqueFd score(open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC));
  if (score) write_all(score.get(), "1000");
}

void fork_children(const Loaded& loaded, Host host, Channel& control) {
  while (auto sockets = control.receive_sockets()) {
    if (!loaded.setup.forks && control.send(encode(ChildStarted{getpid()}))) serve(loaded, host, std::move(*sockets));
    const pid_t child = host.fork();
    if (child < 0) throw CannotCheck(Obstacle::busy_machine, with_errno("cannot fork", errno));
    if (child == 0) {
      control = {};
      serve(loaded, host, std::move(*sockets));
    }
    sockets.reset();
    int status = 0;
    if (!control.send(encode(ChildStarted{child}))) return;
    TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
    if (!control.send(encode(ChildEnded{status}))) return;
  }
}

/// A tool that starts the worker may not pass descriptors on, so then the argument names a socket to connect to.
int run(const char* socket_name, Host host = {}) {
  Channel control(socket_name != nullptr ? connect_to(socket_name) : UniqueFd(kControlFd));
  struct stat status {};
  if (fstat(control.fd(), &status) != 0 || !S_ISSOCK(status.st_mode)) {
    std::fputs("memprobe starts this program itself; run memprobe --help\n", stderr);
    return 2;
  }
  limit_damage_of_a_crash();
  unsetenv("LD_PRELOAD");  // programs that an operator starts are not under test
  const auto tell = [&](const Trouble& trouble) { static_cast<void>(control.send(encode(trouble))); };
  on_refused_thread(tell);
  try {
    const Loaded loaded = load(decode_setup(control.receive().value_or("")));
    const GuardApi* guard = loaded.heap.guard;
    const Ready ready{guard != nullptr ? loaded_malloc_library(guard->platform_malloc()) : loaded_malloc_library()};
    if (control.send(encode(ready))) fork_children(loaded, host, control);
    return EXIT_SUCCESS;
  } catch (const std::exception&) {
    tell(trouble_in_flight());
    return EXIT_FAILURE;
  }
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void memprobe_serve(decltype(Host::fork) fork,
                                                              decltype(Host::start_device) start_device) {
  _exit(run(nullptr, {fork, start_device}));
}

}  // namespace memprobe

// LibTorch's static destructors take long and have nothing to save.
int main(int /*argc*/, char** argv) { _exit(memprobe::run(argv[1])); }
