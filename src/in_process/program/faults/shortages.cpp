// Notices when a process runs out of descriptors or of /dev/shm. Very many calls can fail that way, but whoever minds
// puts the error into words at once, so this stands in front of `strerror`.

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <cstring>

#include "in_process/program/python/first_time.h"
#include "in_process/program/runtime/next.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

/// A call that needed several descriptors has closed those that it got.
constexpr int kLastDescriptors = 8;

void note_shortage(Resource resource, std::uint64_t limit) { note_first_time(program->shortage, {resource, limit}); }

void note_if_out_of_descriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur > INT32_MAX) return;
  const auto count = static_cast<int>(limit.rlim_cur);
  for (int descriptor = count - 1; descriptor >= std::max(count - kLastDescriptors, 0); --descriptor) {
    if (fcntl(descriptor, F_GETFD) != -1) return note_shortage(Resource::descriptors, limit.rlim_cur);
  }
}

void note_if_out_of_shared_memory(std::uint64_t wanted_bytes) {
  struct statvfs room {};
  if (statvfs(kSharedMemoryFolder, &room) == 0 && room.f_bavail * room.f_frsize < wanted_bytes)
    note_shortage(Resource::shared_memory, room.f_blocks * room.f_frsize);
}

void note_error(int number) {
  const SavedErrno saved_errno;
  if (under_test && number == EMFILE) note_if_out_of_descriptors();
  if (under_test && number == ENOSPC) note_if_out_of_shared_memory(1);
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" char* strerror(int number) noexcept {
  note_error(number);
  return next().strerror(number);
}

extern "C" char* strerror_r(int number, char* text, std::size_t bytes) noexcept {
  note_error(number);
  return next().strerror_r(number, text, bytes);
}

/// This fails while there is still some room.
extern "C" int posix_fallocate(int descriptor, off_t offset, off_t bytes) {
  const int error = next().posix_fallocate(descriptor, offset, bytes);
  const SavedErrno saved_errno;
  struct stat file {};
  struct stat folder {};
  if (error == ENOSPC && under_test && fstat(descriptor, &file) == 0 && stat(kSharedMemoryFolder, &folder) == 0 &&
      file.st_dev == folder.st_dev)
    note_if_out_of_shared_memory(static_cast<std::uint64_t>(bytes));
  return error;
}

extern "C" [[gnu::alias("posix_fallocate")]] int posix_fallocate64(int, off64_t, off64_t);

#pragma GCC visibility pop

}  // namespace memprobe::guard
