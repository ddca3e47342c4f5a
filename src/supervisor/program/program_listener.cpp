#include "supervisor/program/program_listener.h"

#include <sys/socket.h>

#include <array>

#include "common/protocol/channel.h"

namespace memprobe {

ProgramListener::ProgramListener(const std::string& socket_name, Handler handler)
    : listener_(listen_at(socket_name)), handler_(std::move(handler)) {}

Wakeup ProgramListener::wakeup() const {
  Wakeup wakeup{{listener_.get()}};
  for (const Connection& connection : connections_) wakeup.fds.push_back(connection.socket.get());
  return wakeup;
}

void ProgramListener::advance() {
  constexpr int kMostAtOnce = 64;  // so that busy processes cannot hold off a timeout
  for (int i = 0; i < kMostAtOnce && is_readable(listener_.get()); ++i) {
    if (UniqueFd peer = accept_own(listener_)) connections_.push_back({std::move(peer), ""});
  }
  connections_.remove_if([this](Connection& connection) { return read_from(connection); });
}

bool ProgramListener::read_from(Connection& connection) {
  const int fd = connection.socket.get();
  std::array<char, 65'536> more{};
  ssize_t count = 0;
  while ((count = recv(fd, more.data(), more.size(), MSG_DONTWAIT)) > 0)
    connection.received.append(more.data(), static_cast<std::size_t>(count));
  if (count < 0) return errno != EAGAIN && errno != EINTR;
  ucred peer{};
  socklen_t size = sizeof peer;
  getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  handler_(connection.received, peer.pid);
  send(fd, "", 1, MSG_NOSIGNAL);
  return true;
}

}  // namespace memprobe
