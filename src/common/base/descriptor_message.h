#pragma once

// Descriptors travel over a Unix socket beside one byte. Nothing here allocates.

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <optional>

namespace memprobe {

template <std::size_t kCount>
class DescriptorMessage {
 public:
  using Descriptors = std::array<int, kCount>;

  static bool send(int socket, const Descriptors& descriptors) {
    DescriptorMessage message;
    cmsghdr* rights = CMSG_FIRSTHDR(&message.header_);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof descriptors);
    std::memcpy(CMSG_DATA(rights), descriptors.data(), sizeof descriptors);
    return sendmsg(socket, &message.header_, MSG_NOSIGNAL) == 1;
  }

  static std::optional<Descriptors> receive(int socket) {
    DescriptorMessage message;
    Descriptors descriptors{};
    if (TEMP_FAILURE_RETRY(recvmsg(socket, &message.header_, MSG_CMSG_CLOEXEC)) != 1) return std::nullopt;
    const cmsghdr* rights = CMSG_FIRSTHDR(&message.header_);
    if (rights == nullptr || rights->cmsg_len != CMSG_LEN(sizeof descriptors)) return std::nullopt;
    std::memcpy(descriptors.data(), CMSG_DATA(rights), sizeof descriptors);
    return descriptors;
  }

 private:
  char byte_ = 0;
  iovec part_{&byte_, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(Descriptors))> control_{};
  msghdr header_{.msg_iov = &part_, .msg_iovlen = 1, .msg_control = control_.data(), .msg_controllen = control_.size()};
};

}  // namespace memprobe
