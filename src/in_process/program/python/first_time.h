#pragma once

#include "in_process/program/python/interpreter.h"
#include "in_process/program/python/stacks.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {

/// Writes the facts with this thread's Python stack, unless some process of the job has done so.
template <typename Facts>
void note_first_time(FirstTime<Facts>& record, const Facts& facts) {
  if (record.is_taken.exchange(true)) return;
  const RecursionGuard guard;
  struct {
    std::span<char> room;

    void send(const void* bytes, std::size_t size) {
      size = std::min(size, room.size());
      std::copy_n(static_cast<const char*>(bytes), size, room.begin());
      room = room.subspan(size);
    }
  } sink{record.python_stack};
  send_frames_of(python_thread(), sink);
  record.facts = facts;
  record.is_written = true;
}

}  // namespace memprobe::guard
