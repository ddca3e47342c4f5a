#pragma once

#include <sys/socket.h>

#include <functional>
#include <list>
#include <set>
#include <string>
#include <string_view>

#include "common/base/files.h"
#include "memprobe/program.h"
#include "supervisor/process/process.h"

namespace memprobe {

/// The connection of a process that may be waiting for an answer. Dropping it sends none.
class Reply {
 public:
  Reply() = default;
  explicit Reply(UniqueFd socket) : socket_(std::move(socket)) {}

  void send(std::string_view answer);

 private:
  UniqueFd socket_;
};

/// Takes messages from all processes of a program and from no other, in the order in which each sent them. It also
/// takes inquiries from its own user and root.
class ProgramListener {
 public:
  using Handler = std::function<void(ProgramMessage type, std::string_view message, pid_t sender, Reply reply)>;

  /// `state_file` is for the processes that ask to join. Throws CannotCheck.
  ProgramListener(const std::string& socket_name, int state_file, Handler handler);

  [[nodiscard]] Wakeup wakeup() const;
  /// Takes in some of what has arrived, without waiting. Says whether there is more.
  bool advance();

 private:
  struct Connection {
    UniqueFd socket;
    ucred sender;
    bool is_member = false;
    std::string received;
  };

  /// Says whether the connection is finished with.
  bool read_from(Connection& connection);
  bool is_of_the_job(const ucred& sender);

  UniqueFd listener_;
  int state_file_;
  Handler handler_;
  std::list<Connection> connections_;
  std::set<std::pair<pid_t, uid_t>> with_other_user_;  ///< processes of the job that have changed their user
};

/// Copies the next record out of a message, and says whether there was one.
template <typename Record>
bool read_record(std::string_view& message, Record& record) {
  if (message.size() < sizeof record) return false;
  message.copy(reinterpret_cast<char*>(&record), sizeof record);
  message.remove_prefix(sizeof record);
  return true;
}

}  // namespace memprobe
