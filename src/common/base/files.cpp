#include "common/base/files.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "common/base/text.h"

namespace memprobe {
namespace {

std::optional<std::string> read_all(const UniqueFd& file, std::size_t max_bytes) {
  if (!file) return std::nullopt;
  std::string content;
  std::array<char, 16384> buffer;
  while (content.size() < max_bytes) {
    const ssize_t count =
        read_waiting(file.get(), std::span(buffer).first(std::min(buffer.size(), max_bytes - content.size())));
    if (count < 0) return std::nullopt;
    if (count == 0) break;
    content.append(buffer.data(), static_cast<std::size_t>(count));
  }
  return content;
}

}  // namespace

std::string errno_text(int error_number) { return std::generic_category().message(error_number); }

std::string with_errno(std::string_view what, int error_number) {
  return std::string(what) + ": " + errno_text(error_number);
}

std::size_t page_bytes() {
  static const auto bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

unsigned usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? static_cast<unsigned>(CPU_COUNT(&cores)) : 1;
}

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

UniqueFd::~UniqueFd() {
  if (fd_ >= 0) close(fd_);
}

Mapping::Mapping(void* address, std::size_t size_bytes) {
  if (address != MAP_FAILED) bytes_ = {static_cast<std::byte*>(address), size_bytes};
}

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

UniqueFd open_regular_file(const std::string& path) {
  UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0) {
    const int error_number = errno;
    throw CannotCheck(with_errno("cannot read " + quote(path), error_number));
  }
  if (!S_ISREG(status.st_mode)) throw CannotCheck(quote(path) + " is not a regular file");
  return file;
}

std::uint64_t file_size_bytes(const UniqueFd& file) {
  struct stat status {};
  return fstat(file.get(), &status) == 0 ? static_cast<std::uint64_t>(status.st_size) : 0;
}

Mapping map_file(const std::string& path) {
  const UniqueFd file = open_regular_file(path);
  const std::uint64_t size_bytes = file_size_bytes(file);
  if (size_bytes == 0) return {};
  Mapping mapping(mmap(nullptr, size_bytes, PROT_READ, MAP_PRIVATE, file.get(), 0), size_bytes);
  const int error_number = errno;
  if (mapping.bytes().empty()) throw CannotCheck(with_errno("cannot map " + quote(path), error_number));
  return mapping;
}

UniqueFd open_input(const std::string& path) {
  return UniqueFd(path == "-" || path == "/dev/stdin" ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                                      : open(path.c_str(), O_RDONLY | O_CLOEXEC));
}

ssize_t read_waiting(int fd, std::span<char> into) {
  for (pollfd input{fd, POLLIN, 0};; poll(&input, 1, -1)) {
    const ssize_t count = read(fd, into.data(), into.size());
    if (count >= 0 || (errno != EINTR && errno != EAGAIN)) return count;
  }
}

std::optional<std::string> read_input(const std::string& path, std::size_t max_bytes) {
  return read_all(open_input(path), max_bytes);
}

std::optional<std::string> read_file(const std::string& path, std::size_t max_bytes) {
  return read_all(UniqueFd(open(path.c_str(), O_RDONLY | O_CLOEXEC)), max_bytes);
}

bool write_all(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(fd, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) bytes.remove_prefix(static_cast<std::size_t>(count));
  }
  return true;
}

std::optional<std::string> keyed_text(std::string_view text, std::string_view key) {
  for (auto at = text.find(key); at != std::string_view::npos; at = text.find(key, at + 1)) {
    std::string_view rest = text.substr(at + key.size());
    rest = rest.substr(0, rest.find('\n'));
    const auto start = rest.find_first_not_of(": \t");
    if ((at == 0 || text[at - 1] == '\n') && start != 0 && start != std::string_view::npos) {
      return std::string(trim(rest.substr(start)));
    }
  }
  return std::nullopt;
}

std::optional<std::uint64_t> keyed_number(std::string_view text, std::string_view key) {
  const auto value = keyed_text(text, key);
  if (!value) return std::nullopt;
  const bool in_kib = value->ends_with(" kB");
  const auto number = read_integer(value->substr(0, value->size() - (in_kib ? 3 : 0)));
  if (!number || *number < 0) return std::nullopt;
  return static_cast<std::uint64_t>(*number) * (in_kib ? 1024 : 1);
}

}  // namespace memprobe
