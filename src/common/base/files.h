#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace memprobe {

/// `what`, a colon and the text of an errno value.
std::string with_errno(std::string_view what, int error_number);
std::string errno_text(int error_number);

std::size_t page_bytes();

/// The cores that this process may run on.
unsigned usable_cores();

/// The value of an environment variable; empty when it is unset.
std::string environment_variable(const char* name);

class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~UniqueFd();

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

class Mapping {
 public:
  Mapping() = default;
  /// Takes over the result of mmap; MAP_FAILED gives an empty one.
  Mapping(void* address, std::size_t size_bytes);
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }
  [[nodiscard]] std::string_view text() const { return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()}; }

 private:
  std::span<std::byte> bytes_;
};

/// Opens a regular file for reading. Throws CannotCheck, and does not block on a pipe.
UniqueFd open_regular_file(const std::string& path);
std::uint64_t file_size_bytes(const UniqueFd& file);
/// Maps a whole regular file for reading. Throws CannotCheck.
Mapping map_file(const std::string& path);

/// Works for files under /proc too. None when the file cannot be read.
std::optional<std::string> read_file(const std::string& path, std::size_t max_bytes = SIZE_MAX);
/// Opens a file that the user named. `-` and /dev/stdin are this process's own descriptor 0, which cannot be opened by
/// name when it is a socket or another user's pipe. None, with errno set, on failure.
UniqueFd open_input(const std::string& path);
/// Reads as read(2) does, but waits where that would return without data.
ssize_t read_waiting(int fd, std::span<char> into);
std::optional<std::string> read_input(const std::string& path, std::size_t max_bytes);
/// False, with errno set, when not everything could be written.
bool write_all(int fd, std::string_view bytes);

/// What follows `key` and its colon or blanks on a line of `text`, as /proc and cgroup files have it.
std::optional<std::string> keyed_text(std::string_view text, std::string_view key);
/// The same as a number, in bytes where it has the unit kB.
std::optional<std::uint64_t> keyed_number(std::string_view text, std::string_view key);

}  // namespace memprobe
