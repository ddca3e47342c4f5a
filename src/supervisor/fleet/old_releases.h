#pragma once

// All that is needed only to read what earlier releases have saved.

#include "common/base/text.h"
#include "memprobe/report.h"

namespace memprobe {

/// The finding as earlier releases would have written it into a baseline. The first is that of 0.3.0.
std::vector<Finding> as_earlier_releases_saw(const Finding& finding);

/// The id that a saved result has today. Reports of 0.3.0 and before show a command's secrets.
std::string id_without_secrets(const std::string& id, const Words& command);

/// Their results have no title, so one is made of the command or the id.
std::string title_before_0_4_0(const Json& result);

/// Only the status of the whole report shows whether a skip was under `--strict`.
void mark_strict_before_0_4_0(const Json& saved, Report& report);

}  // namespace memprobe
