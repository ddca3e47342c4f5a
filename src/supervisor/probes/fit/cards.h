#pragma once

#include <string>

#include "memprobe/simulation.h"

namespace memprobe {

struct NamedCard {
  std::string name;
  SimulatedCard card;

  bool operator==(const NamedCard& other) const { return name == other.name; }
};

/// `h100`, a size such as `48GiB`, or `h100:40GiB` for that card with another size. Throws UsageError.
NamedCard parse_card(const std::string& text);

/// A table of the known cards, for people.
std::string describe_cards();

}  // namespace memprobe
