#include "in_process/worker/allocators/page_lock.h"

#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "common/base/errors.h"
#include "common/base/files.h"

namespace memprobe {
namespace {

void drop_lock_capability() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  if (syscall(SYS_capget, &header, sets.data()) != 0) throw CannotCheck(with_errno("cannot read capabilities", errno));
  auto& set = sets[CAP_TO_INDEX(CAP_IPC_LOCK)];
  if ((set.effective & CAP_TO_MASK(CAP_IPC_LOCK)) == 0) return;
  set.effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
  set.permitted &= ~CAP_TO_MASK(CAP_IPC_LOCK);
  set.inheritable &= ~CAP_TO_MASK(CAP_IPC_LOCK);
  if (syscall(SYS_capset, &header, sets.data()) != 0) throw CannotCheck(with_errno("cannot drop CAP_IPC_LOCK", errno));
}

std::uint64_t locked_bytes() {
  const auto bytes = keyed_number(read_file("/proc/self/status").value_or(""), "VmLck");
  if (!bytes) throw CannotCheck("this kernel does not show VmLck in /proc/self/status, so a lock cannot be confirmed");
  return *bytes;
}

std::uint64_t resident_bytes(std::span<std::byte> pages) {
  std::vector<unsigned char> present(pages.size() / page_bytes());
  if (mincore(pages.data(), pages.size(), present.data()) != 0) throw CannotCheck(with_errno("mincore failed", errno));
  const auto count =
      std::count_if(present.begin(), present.end(), [](unsigned char flags) { return (flags & 1U) != 0; });
  return static_cast<std::uint64_t>(count) * page_bytes();
}

}  // namespace

LockEvidence lock_pages(const LockRequest& request) {
  drop_lock_capability();
  LockEvidence evidence{.rounded_bytes = (request.size_bytes + page_bytes() - 1) / page_bytes() * page_bytes()};
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) evidence.limit_bytes = limit.rlim_cur;

  const Mapping mapping(
      mmap(nullptr, evidence.rounded_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
      evidence.rounded_bytes);
  const std::span<std::byte> pages = mapping.bytes();
  if (pages.empty()) throw CannotCheck(with_errno("cannot map the pages to lock", errno));
  const std::uint64_t before = locked_bytes();
  const auto newly_locked = [before] { return std::max(locked_bytes(), before) - before; };
  if (mlock(pages.data(), request.size_bytes) != 0) evidence.error_number = errno;
  evidence.locked_bytes = newly_locked();
  evidence.resident_bytes = resident_bytes(pages);
  munlock(pages.data(), request.size_bytes);
  evidence.still_locked_bytes = newly_locked();
  return evidence;
}

}  // namespace memprobe
