#pragma once

#include <cstddef>
#include <span>

#include "memprobe/program.h"

namespace memprobe::guard {

/// Carries one message to the supervisor. A program may close any descriptor, so none is kept between messages.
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
  /// The same, but it waits until the supervisor has dealt with the message.
  bool finish_and_wait();
  /// The same, for an answer that is a text and a zero byte. A long one is cut short.
  bool finish_and_receive(std::span<char> into);
  /// The same, for an answer that holds a descriptor. It is -1 on failure.
  int finish_and_receive_file();

 private:
  void flush();

  int socket_;
  bool whole_ = false;
  std::array<char, 2048> unsent_{};
  std::size_t unsent_bytes_ = 0;
};

/// What a launcher called this process, or nothing.
void read_rank(FixedText<32>& rank);

}  // namespace memprobe::guard
