#include "in_process/program/runtime/connection.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "common/base/descriptor_message.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

/// The supervisor is silent while it reads a large library's symbols for a fault, which a busy machine draws out.
constexpr std::int64_t kSilentSecondsAtFault = 120;
constexpr std::int64_t kSilentSecondsWhileCounting = 20;
/// Even for one that is alive. Its reader's own limit is lower.
constexpr std::int64_t kMostWaitedSeconds = 900;

}  // namespace

Connection::Connection() : socket_(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  std::strncpy(address.sun_path + (settings->socket_name[0] == '/' ? 0 : 1), settings->socket_name.data(),
               sizeof address.sun_path - 2);
  do {
    whole_ = socket_ >= 0 && connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
  } while (!whole_ && socket_ >= 0 && (errno == EAGAIN || errno == EINTR) && wait_for(0));
  const pid_t sender = getpid();
  send(&sender, sizeof sender);
}

Connection::~Connection() {
  if (socket_ >= 0) close(socket_);
}

/// A short wait that took long is counted as short, since the whole job may have been stopped.
bool Connection::wait_for(short events) {
  const int slice_milliseconds = events != 0 ? 100 : 5;
  const std::int64_t patience = settings->options.counts() ? kSilentSecondsWhileCounting : kSilentSecondsAtFault;
  do {
    const std::uint64_t heartbeat = program != nullptr ? program->heartbeat.load() : 0;
    if (std::exchange(heartbeat_, heartbeat) != heartbeat) silent_nanoseconds_ = 0;
    const bool is_stalled = silent_nanoseconds_ > patience * kNanosecondsPerSecond;
    if (is_stalled && program != nullptr) program->stalled_at = heartbeat + 1;
    if (is_stalled || (program != nullptr && program->stalled_at == heartbeat + 1) ||
        waited_nanoseconds_ > kMostWaitedSeconds * kNanosecondsPerSecond)
      return false;
    pollfd watched{events != 0 ? socket_ : -1, events, 0};
    const std::int64_t began = now_nanoseconds();
    const int ready = poll(&watched, 1, slice_milliseconds);
    if (ready > 0 || (ready < 0 && errno != EINTR)) return ready > 0;
    const std::int64_t passed = std::min(now_nanoseconds() - began, std::int64_t{slice_milliseconds} * 1'000'000);
    silent_nanoseconds_ += passed;
    waited_nanoseconds_ += passed;
  } while (events != 0);
  return true;
}

void Connection::write_out(std::string_view bytes) {
  while (whole_ && !bytes.empty()) {
    const ssize_t sent = ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    whole_ = sent > 0 || ((errno == EAGAIN || errno == EINTR) && wait_for(POLLOUT));
    bytes.remove_prefix(static_cast<std::size_t>(std::max<ssize_t>(sent, 0)));
  }
}

void Connection::send(const void* bytes, std::size_t size) {
  if (unsent_bytes_ + size > unsent_.size()) write_out({unsent_.data(), std::exchange(unsent_bytes_, 0)});
  if (size > unsent_.size()) return write_out({static_cast<const char*>(bytes), size});
  std::copy_n(static_cast<const char*>(bytes), size,
              unsent_.data() + std::exchange(unsent_bytes_, unsent_bytes_ + size));
}

bool Connection::finish() {
  write_out({unsent_.data(), std::exchange(unsent_bytes_, 0)});
  return whole_ = whole_ && shutdown(socket_, SHUT_WR) == 0;
}

ssize_t Connection::receive(std::span<char> into) {
  while (whole_ && wait_for(POLLIN)) {
    const ssize_t count = recv(socket_, into.data(), into.size(), 0);
    if (count >= 0 || (errno != EAGAIN && errno != EINTR)) return count;
  }
  return -1;
}

int Connection::receive_file() {
  const auto file = whole_ && wait_for(POLLIN) ? DescriptorMessage<1>::receive(socket_) : std::nullopt;
  return file ? file->front() : -1;
}

}  // namespace memprobe::guard
