#pragma once

#include <sys/socket.h>

#include <functional>
#include <list>
#include <string>
#include <string_view>

#include "common/base/files.h"
#include "memprobe/program.h"
#include "supervisor/process/process.h"

namespace memprobe {

/// Takes messages from all processes of a program and from no other, in the order in which each sent them. It also
/// answers its own user and root.
class ProgramListener {
 public:
  /// A process that waits for an answer gets it when this returns.
  using Handler = std::function<void(ProgramMessage type, std::string_view message, pid_t sender)>;
  /// For an inquiry, and for a question about a test.
  using Answerer = std::function<std::string(ProgramMessage type, std::string_view message, pid_t sender)>;

  /// `state_file` is for the processes that ask to join. Throws CannotCheck.
  ProgramListener(const std::string& socket_name, int state_file, Handler handler, Answerer answerer);

  [[nodiscard]] Wakeup wakeup() const;
  /// Takes in what has arrived, without waiting.
  void advance();

 private:
  struct Connection {
    UniqueFd socket;
    ucred sender;
    bool is_member = false;
    std::string received;
  };

  /// Says whether the connection is finished with.
  bool read_from(Connection& connection);

  UniqueFd listener_;
  int state_file_;
  Handler handler_;
  Answerer answerer_;
  std::list<Connection> connections_;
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
