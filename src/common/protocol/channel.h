#pragma once

#include <sys/socket.h>

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "common/base/files.h"

namespace memprobe {

/// The descriptor on which a worker finds its supervisor.
inline constexpr int kControlFd = 3;

/// The two sockets of a worker's child: one for requests and messages, one for fault records.
using ChildSockets = std::array<UniqueFd, 2>;

/// Two connected Unix sockets of that type. Throws CannotCheck.
std::pair<UniqueFd, UniqueFd> socket_pair(int type);

/// Listens under a name in the abstract namespace, which leaves no file, or at an absolute path. Throws CannotCheck.
UniqueFd listen_at(const std::string& name);
/// These give none on failure. Anyone can connect: the first says who did, and the second drops another user's
/// connection.
std::pair<UniqueFd, ucred> accept_any(const UniqueFd& listener);
UniqueFd accept_own(const UniqueFd& listener);
UniqueFd connect_to(const std::string& name);

/// Whole messages over a stream socket.
class Channel {
 public:
  Channel() = default;
  explicit Channel(UniqueFd socket) : socket_(std::move(socket)) {}

  [[nodiscard]] int fd() const { return socket_.get(); }

  /// False when the other end is gone.
  [[nodiscard]] bool send(std::string_view message) const;
  /// Waits for the next message. None when the other end is gone.
  std::optional<std::string> receive();

  /// For a poll loop: takes in what has arrived, without waiting. False when the other end is gone.
  bool read_available();
  /// The next message among those taken in.
  std::optional<std::string> next();

  /// Sockets travel between messages, never while one is under way.
  [[nodiscard]] bool send_sockets(const ChildSockets& sockets) const;
  [[nodiscard]] std::optional<ChildSockets> receive_sockets() const;

 private:
  bool read_some(int flags);

  UniqueFd socket_;
  std::string pending_;
};

}  // namespace memprobe
