#pragma once

#include "common/base/text.h"

namespace memprobe {

/// The command as reports show it: `REDACTED` stands for the value of each option or variable that is named as a
/// secret, and for the password of each URL. It also looks inside a word, which may be a script or JSON.
Words without_secrets(Words command);

}  // namespace memprobe
