#include "supervisor/process/forked_child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

namespace memprobe {
namespace {

/// It does what it can: a lower limit that it has inherited stays.
void bound_this_process() {
  constexpr rlim_t kMostCpuSeconds = 600;
  constexpr rlimit kTime{kMostCpuSeconds, kMostCpuSeconds};
  constexpr rlimit kNoCore{0, 0};
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  setrlimit(RLIMIT_CPU, &kTime);
  setrlimit(RLIMIT_CORE, &kNoCore);
  if (const UniqueFd score(open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC)); score)
    write_all(score.get(), "1000");
}

}  // namespace

ForkedChild::ForkedChild(const std::function<void(const Channel&)>& work) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) return;
  channel_ = Channel(UniqueFd(ends[0]));
  const Channel to_parent{UniqueFd(ends[1])};
  if ((pid_ = fork()) != 0) return;
  channel_ = {};
  bound_this_process();
  try {
    work(to_parent);
  } catch (const std::exception&) {
    _exit(1);
  }
  _exit(0);
}

ForkedChild::~ForkedChild() {
  if (pid_ > 0 && kill(pid_, SIGKILL) == 0) TEMP_FAILURE_RETRY(waitpid(pid_, nullptr, 0));
}

}  // namespace memprobe
