#include "in_process/program/runtime/address_limit.h"

#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

rlim_t with_reserve(rlim_t asked, rlim_t most) {
  const std::size_t reserve = program_heap.reserved_bytes();
  return asked < reserve && asked <= most ? std::min(asked + reserve, most) : asked;
}

int change_limit(pid_t pid, int resource, const rlimit* wanted, rlimit* earlier) {
  rlimit now{};
  const bool is_own = resource == RLIMIT_AS && under_test && getpid() == own_pid && (pid == 0 || pid == own_pid);
  if (!is_own || system_limit(0, RLIMIT_AS, nullptr, &now) != 0 ||
      (wanted != nullptr && wanted->rlim_cur > wanted->rlim_max))
    return system_limit(pid, resource, wanted, earlier);
  const rlimit told = raised_address_limit ? raised_address_limit->asked : now;
  if (wanted != nullptr) {
    const rlim_t hard = with_reserve(wanted->rlim_max, now.rlim_max);
    const RaisedLimit limit{*wanted, {with_reserve(wanted->rlim_cur, hard), hard}};
    if (system_limit(0, RLIMIT_AS, &limit.given, nullptr) != 0) return -1;
    raised_address_limit = limit;
  }
  if (earlier != nullptr) *earlier = told;
  return 0;
}

}  // namespace

// The headers give each of these pairs two types, which are the same on a 64-bit system.
#pragma GCC visibility push(default)
extern "C" {
int exchange_limit(pid_t pid, int resource, const rlimit* wanted, rlimit* earlier) asm("prlimit");
[[gnu::alias("prlimit")]] int exchange_large_limit(pid_t, int, const rlimit*, rlimit*) asm("prlimit64");
int set_limit(int resource, const rlimit* wanted) asm("setrlimit");
[[gnu::alias("setrlimit")]] int set_large_limit(int, const rlimit*) asm("setrlimit64");
int get_limit(int resource, rlimit* current) asm("getrlimit");
[[gnu::alias("getrlimit")]] int get_large_limit(int, rlimit*) asm("getrlimit64");

int exchange_limit(pid_t pid, int resource, const rlimit* wanted, rlimit* earlier) {
  return change_limit(pid, resource, wanted, earlier);
}
int set_limit(int resource, const rlimit* wanted) { return change_limit(0, resource, wanted, nullptr); }
int get_limit(int resource, rlimit* current) { return change_limit(0, resource, nullptr, current); }
}
#pragma GCC visibility pop

}  // namespace memprobe::guard
