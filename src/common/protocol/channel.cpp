#include "common/protocol/channel.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "common/base/descriptor_message.h"
#include "common/base/errors.h"

namespace memprobe {
namespace {

using Length = std::uint64_t;

/// Makes a socket, and binds or connects it to the name.
UniqueFd named_socket(const std::string& name, int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(address.sun_path + (name.starts_with('/') ? 0 : 1), sizeof address.sun_path - 1);
  UniqueFd made(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  return made && attach(made.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 ? std::move(made)
                                                                                                      : UniqueFd();
}

}  // namespace

UniqueFd listen_at(const std::string& name) {
  UniqueFd listener = named_socket(name, ::bind);
  if (!listener || listen(listener.get(), SOMAXCONN) != 0)
    throw CannotCheck(with_errno("cannot listen for the worker", errno));
  return listener;
}

std::pair<UniqueFd, ucred> accept_any(const UniqueFd& listener) {
  UniqueFd peer(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  ucred who{};
  socklen_t size = sizeof who;
  if (peer && getsockopt(peer.get(), SOL_SOCKET, SO_PEERCRED, &who, &size) != 0) peer = {};
  return {std::move(peer), who};
}

UniqueFd accept_own(const UniqueFd& listener) {
  std::pair<UniqueFd, ucred> peer = accept_any(listener);
  if (peer.second.uid != geteuid()) return {};
  return std::move(peer.first);
}

UniqueFd connect_to(const std::string& name) { return named_socket(name, ::connect); }

std::pair<UniqueFd, UniqueFd> socket_pair(int type) {
  std::array<int, 2> fds{};
  if (socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, fds.data()) != 0) {
    throw CannotCheck(with_errno("cannot make a socket", errno));
  }
  return {UniqueFd(fds[0]), UniqueFd(fds[1])};
}

bool Channel::send(std::string_view message) const {
  const Length length = message.size();
  std::string frame(reinterpret_cast<const char*>(&length), sizeof length);
  frame += message;
  for (std::string_view rest = frame; !rest.empty();) {
    const ssize_t count = ::send(fd(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) rest.remove_prefix(static_cast<std::size_t>(count));
  }
  return true;
}

std::optional<std::string> Channel::receive() {
  for (;;) {
    if (auto message = next()) return message;
    if (!read_some(0)) return std::nullopt;
  }
}

bool Channel::read_available() { return read_some(MSG_DONTWAIT); }

std::optional<std::string> Channel::next() {
  Length length = 0;
  if (pending_.size() < sizeof length) return std::nullopt;
  std::memcpy(&length, pending_.data(), sizeof length);
  if (pending_.size() - sizeof length < length) return std::nullopt;
  std::string message = pending_.substr(sizeof length, length);
  pending_.erase(0, sizeof length + length);
  return message;
}

bool Channel::read_some(int flags) {
  std::array<char, 65536> buffer;
  const ssize_t count = recv(fd(), buffer.data(), buffer.size(), flags);
  if (count > 0) pending_.append(buffer.data(), static_cast<std::size_t>(count));
  return count > 0 || (count < 0 && (errno == EINTR || errno == EAGAIN));
}

bool Channel::send_sockets(const ChildSockets& sockets) const {
  return DescriptorMessage<2>::send(fd(), {sockets[0].get(), sockets[1].get()});
}

std::optional<ChildSockets> Channel::receive_sockets() const {
  const auto sockets = DescriptorMessage<2>::receive(fd());
  return sockets ? std::optional(ChildSockets{UniqueFd((*sockets)[0]), UniqueFd((*sockets)[1])}) : std::nullopt;
}

}  // namespace memprobe
