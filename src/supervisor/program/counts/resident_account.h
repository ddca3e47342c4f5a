#pragma once

#include "memprobe/peak.h"
#include "supervisor/program/counts/counts_message.h"

namespace memprobe {

/// Leads from that moment's live bytes to what the kernel counted then.
ResidentAccount account_of(const SentResident& sent, std::int64_t static_bytes);

}  // namespace memprobe
