#include "in_process/program/runtime/connection.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "common/base/descriptor_message.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {

Connection::Connection() : socket_(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  std::strncpy(address.sun_path + 1, settings->socket_name.data(), sizeof address.sun_path - 2);
  whole_ = socket_ >= 0 &&
           TEMP_FAILURE_RETRY(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address)) == 0;
  const pid_t sender = getpid();
  send(&sender, sizeof sender);
}

Connection::~Connection() {
  if (socket_ >= 0) close(socket_);
}

void Connection::send(const void* bytes, std::size_t size) {
  for (std::string_view rest(static_cast<const char*>(bytes), size); whole_ && !rest.empty();) {
    const std::size_t taken = std::min(rest.size(), unsent_.size() - unsent_bytes_);
    std::memcpy(&unsent_[unsent_bytes_], rest.data(), taken);
    rest.remove_prefix(taken);
    if ((unsent_bytes_ += taken) == unsent_.size()) flush();
  }
}

void Connection::flush() {
  for (std::size_t done = 0; whole_ && done < unsent_bytes_;) {
    const ssize_t sent = TEMP_FAILURE_RETRY(::send(socket_, &unsent_[done], unsent_bytes_ - done, MSG_NOSIGNAL));
    whole_ = sent > 0;
    done += static_cast<std::size_t>(sent);
  }
  unsent_bytes_ = 0;
}

bool Connection::finish() {
  flush();
  whole_ = whole_ && shutdown(socket_, SHUT_WR) == 0;
  return whole_;
}

bool Connection::finish_and_wait() {
  char answer = 0;
  return finish() && TEMP_FAILURE_RETRY(recv(socket_, &answer, 1, 0)) == 1;
}

bool Connection::finish_and_receive(std::span<char> into) {
  if (!finish()) return false;
  for (std::size_t used = 0; used + 1 < into.size();) {
    const ssize_t count = TEMP_FAILURE_RETRY(recv(socket_, &into[used], into.size() - 1 - used, 0));
    if (count <= 0) return count == 0 && used != 0 && into[used - 1] == 0;
    into[used += static_cast<std::size_t>(count)] = 0;
  }
  return true;
}

int Connection::finish_and_receive_file() {
  const auto file = finish() ? DescriptorMessage<1>::receive(socket_) : std::nullopt;
  return file ? file->front() : -1;
}

void read_rank(FixedText<32>& rank) {
  rank[0] = 0;
  for (const char* variable : kRankVariables) {
    if (rank[0] == 0) set_text(rank, std::getenv(variable));
  }
}

}  // namespace memprobe::guard
