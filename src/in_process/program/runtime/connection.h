#pragma once

#include <cstddef>
#include <span>

#include "in_process/guard/platform.h"
#include "memprobe/program.h"

namespace memprobe::guard {

/// Carries one message to the supervisor. A program may close any descriptor, so none is kept between messages. Every
/// wait ends once the supervisor has shown no sign of life for a while, and no process waits again until it has.
/// Signal-safe.
class Connection {
 public:
  Connection();
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  void send(const void* bytes, std::size_t size);
  /// Ends the message, and says whether all of it went out.
  bool finish();
  /// Waits for more of the answer, and returns its length: 0 at its end, and negative if none came.
  ssize_t receive(std::span<char> into);
  /// The same, for an answer that holds a descriptor. It is -1 on failure.
  int receive_file();

 private:
  void write_out(std::string_view bytes);
  /// Without events, it only lets a moment pass. False when it is no use to go on.
  bool wait_for(short events);

  NoCancellation uninterrupted_;
  int socket_;
  bool whole_ = false;
  std::uint64_t heartbeat_ = 0;
  std::int64_t silent_nanoseconds_ = 0;
  std::int64_t waited_nanoseconds_ = 0;
  std::array<char, 1024> unsent_{};
  std::size_t unsent_bytes_ = 0;
};

}  // namespace memprobe::guard
