#include "common/protocol/channel.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "common/base/errors.h"

namespace memprobe {
namespace {

using Length = std::uint64_t;

/// One byte of data with room for two descriptors beside it.
struct SocketMessage {
  SocketMessage() {
    header.msg_iov = &vector;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  std::array<int, 2> fds{};
  char byte = 0;
  iovec vector{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof fds)> control{};
  msghdr header{};
};

/// Makes a socket, and binds or connects it to the name.
UniqueFd named_socket(const std::string& name, int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  UniqueFd made(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  return made && attach(made.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 ? std::move(made)
                                                                                                      : UniqueFd();
}

}  // namespace

UniqueFd listen_at(const std::string& name) {
  UniqueFd listener = named_socket(name, ::bind);
  if (!listener || listen(listener.get(), 4) != 0) throw CannotCheck(with_errno("cannot listen for the worker", errno));
  return listener;
}

UniqueFd accept_own(const UniqueFd& listener) {
  UniqueFd peer(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  ucred who{};
  socklen_t size = sizeof who;
  return peer && getsockopt(peer.get(), SOL_SOCKET, SO_PEERCRED, &who, &size) == 0 && who.uid == geteuid()
             ? std::move(peer)
             : UniqueFd();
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
  SocketMessage message;
  message.fds = {sockets[0].get(), sockets[1].get()};
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof message.fds);
  std::memcpy(CMSG_DATA(rights), message.fds.data(), sizeof message.fds);
  return sendmsg(fd(), &message.header, MSG_NOSIGNAL) == 1;
}

std::optional<ChildSockets> Channel::receive_sockets() const {
  SocketMessage message;
  if (TEMP_FAILURE_RETRY(recvmsg(fd(), &message.header, MSG_CMSG_CLOEXEC)) != 1) return std::nullopt;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights == nullptr || rights->cmsg_len != CMSG_LEN(sizeof message.fds)) return std::nullopt;
  std::memcpy(message.fds.data(), CMSG_DATA(rights), sizeof message.fds);
  return ChildSockets{UniqueFd(message.fds[0]), UniqueFd(message.fds[1])};
}

}  // namespace memprobe
