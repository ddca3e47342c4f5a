// An idle process in the group of the user's program, started with the signals blocked that memprobe passes on. Sent
// the number of one, it answers whether that has reached it too. Its name is not memprobe's, so `pkill memprobe` misses
// it.

#include <unistd.h>

#include <csignal>
#include <ctime>

int main() {
  for (char number = 0; read(STDIN_FILENO, &number, 1) == 1;) {
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, number);
    const timespec patience{.tv_nsec = 20'000'000};  // a scheduler signals a job's processes one by one
    const bool arrived = sigtimedwait(&wanted, nullptr, &patience) == number;
    if (write(STDIN_FILENO, &arrived, 1) != 1) return 1;
  }
  return 0;
}
