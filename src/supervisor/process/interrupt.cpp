#include "supervisor/process/interrupt.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

namespace memprobe {
namespace {

// A signal handler has no argument that could carry this state.
std::atomic<int> received = 0;
int wake_fd = -1;

void on_interrupt(int number) {
  received = number;
  eventfd_write(wake_fd, 1);
}

}  // namespace

void catch_interrupts() {
  wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action {};
    if (sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_IGN && number == SIGHUP) continue;
    action = {};
    action.sa_handler = on_interrupt;
    sigaction(number, &action, nullptr);
  }
}

int interrupt_fd() { return wake_fd; }

void throw_if_interrupted() {
  if (received != 0) throw Interrupted();
}

void die_of_interrupt() {
  std::signal(received, SIG_DFL);
  std::raise(received);
  _exit(128 + received);
}

}  // namespace memprobe
