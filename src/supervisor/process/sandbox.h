#pragma once

#include "common/base/text.h"
#include "common/protocol/packing.h"

namespace memprobe {

/// A view of the machine in which a job can read all that it could before, and leaves nothing behind. What it writes
/// goes to a layer above each file system, and it has a network of its own and no GPU.
struct Sandbox {
  std::string scratch;  ///< a folder for those layers, which is the job's to write to; empty for no sandbox
  Words writable;       ///< the paths whose changes last
  bool has_network = false;
};
MEMPROBE_MEMBERS(Sandbox, scratch, writable, has_network)

/// For a process without threads that is about to become the job. Throws CannotCheck.
void enter_sandbox(const Sandbox& sandbox);

/// Makes the layers removable, once the job has ended.
void unlock_layers(const std::string& scratch);

}  // namespace memprobe
