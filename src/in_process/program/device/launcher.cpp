// What compute-sanitizer starts for `run --device cuda`. It runs the user's command with the library preloaded, notes
// how that ended, and stays until all of the command's processes have gone.

#include <sys/prctl.h>
#include <sys/wait.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <string>

#include "in_process/program/runtime/state_file.h"

int main(int argc, char** argv) {
  const memprobe::ProgramSettings* settings = memprobe::guard::map_settings();
  memprobe::ProgramState* state = memprobe::guard::map_state(settings);
  if (state == nullptr || argc < 2) {
    std::fputs("memprobe starts this program itself; run memprobe --help\n", stderr);
    return 2;
  }
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  state->launcher_pid = getpid();
  sigset_t all;
  sigset_t inherited;
  sigfillset(&all);
  sigprocmask(SIG_BLOCK, &all, &inherited);
  const auto on_child = std::signal(SIGCHLD, SIG_DFL);
  const pid_t command = fork();
  if (command == 0) {
    std::signal(SIGCHLD, on_child);
    sigprocmask(SIG_SETMASK, &inherited, nullptr);
    const char* users = std::getenv("LD_PRELOAD");
    const std::string others = users == nullptr || *users == 0 ? "" : std::string(":") + users;
    setenv("LD_PRELOAD", (memprobe::text_in(settings->preload) + others).c_str(), 1);
    execvp(argv[1], argv + 1);
  }
  if (command <= 0) {
    std::perror(argv[1]);
    return 127;
  }
  state->command_pid = command;
  int status = 0;
  for (pid_t ended = 0; (ended = wait(&status)) > 0 || errno == EINTR;) {
    if (ended == command) state->command_status = status;
  }
  return 0;
}
