#include "supervisor/program/program_listener.h"

#include <sys/socket.h>

#include <array>

#include "common/base/descriptor_message.h"
#include "common/protocol/channel.h"
#include "supervisor/program/job_processes.h"

namespace memprobe {
namespace {

/// Older versions of gVisor answer a question about the peer with the asker's own pid.
bool is_known(const ucred& sender) { return sender.pid != getpid(); }

bool may_inquire(const ucred& sender) { return sender.uid == 0 || sender.uid == geteuid(); }

}  // namespace

/// An asker that does not read must not hold up the job. A reader may have inherited the socket, so closing is no end.
void Reply::send(std::string_view answer) {
  constexpr timeval kPatience{.tv_sec = 2};
  if (setsockopt(socket_.get(), SOL_SOCKET, SO_SNDTIMEO, &kPatience, sizeof kPatience) == 0)
    ::send(socket_.get(), answer.data(), answer.size(), MSG_NOSIGNAL);
  shutdown(socket_.get(), SHUT_RDWR);
}

ProgramListener::ProgramListener(const std::string& socket_name, int state_file, Handler handler)
    : listener_(listen_at(socket_name)), state_file_(state_file), handler_(std::move(handler)) {}

/// Anyone can connect. A process that sent its last words and has gone is known only by its user, or from before.
bool ProgramListener::is_of_the_job(const ucred& sender) {
  const Kinship kinship = kinship_of(sender.pid);
  if (sender.uid == geteuid()) return kinship != Kinship::stranger;
  if (kinship == Kinship::descendant) with_other_user_.emplace(sender.pid, sender.uid);
  return kinship != Kinship::stranger && with_other_user_.contains({sender.pid, sender.uid});
}

Wakeup ProgramListener::wakeup() const {
  Wakeup wakeup{{listener_.get()}};
  for (const Connection& connection : connections_) wakeup.fds.push_back(connection.socket.get());
  return wakeup;
}

bool ProgramListener::advance() {
  constexpr int kMostAtOnce = 64;  // so that busy processes cannot hold off a timeout
  for (int i = 0; i < kMostAtOnce && is_readable(listener_.get()); ++i) {
    auto [socket, sender] = accept_any(listener_);
    const bool is_member = socket && (!is_known(sender) || is_of_the_job(sender));
    if (is_member || (socket && may_inquire(sender))) connections_.push_back({std::move(socket), sender, is_member});
  }
  connections_.remove_if([this](Connection& connection) { return read_from(connection); });
  return is_readable(listener_.get());
}

bool ProgramListener::read_from(Connection& connection) {
  const int fd = connection.socket.get();
  std::array<char, 65'536> more{};
  ssize_t count = 0;
  while ((count = recv(fd, more.data(), more.size(), MSG_DONTWAIT)) > 0)
    connection.received.append(more.data(), static_cast<std::size_t>(count));
  if (count < 0) return errno != EAGAIN && errno != EINTR;
  std::string_view message = connection.received;
  ucred claimed = connection.sender;
  if (!read_record(message, claimed.pid) || !(is_known(connection.sender) || is_of_the_job(claimed))) return true;
  ProgramMessage type{};
  if (std::string_view start = message; !read_record(start, type)) return true;
  const pid_t pid = is_known(connection.sender) ? connection.sender.pid : claimed.pid;
  if (!(type == ProgramMessage::inquiry ? may_inquire(connection.sender) : connection.is_member)) return true;
  if (type == ProgramMessage::join) {
    DescriptorMessage<1>::send(fd, {state_file_});
  } else {
    handler_(type, message, pid, Reply(std::move(connection.socket)));
  }
  return true;
}

}  // namespace memprobe
