#include "supervisor/probes/fit/cards.h"

#include <fmt/format.h>

#include "common/base/errors.h"
#include "common/base/files.h"
#include "common/base/numbers.h"
#include "memprobe/report.h"
#include "supervisor/process/installation.h"

namespace memprobe {
namespace {

/// What a size alone is simulated on.
constexpr const char* kPlainCard = "a100-80gb";

Json known_cards() { return Json::parse(map_file(shared_path("fit/cards.json")).text()).at("cards"); }

std::int64_t bytes_in(const Json& entry, const char* field) { return entry.at(field).get<std::int64_t>() << 20U; }

/// So `RTX 3090` and `rtx3090` are `rtx-3090`.
std::string without_separators(const std::string& name) {
  return replaced(replaced(replaced(name, "-", ""), " ", ""), "_", "");
}

NamedCard card_named(const std::string& name) {
  Words names;
  for (const Json& entry : known_cards()) {
    names.push_back(entry.at("name"));
    if (without_separators(names.back()) != without_separators(name)) continue;
    SimulatedCard card{{},
                       bytes_in(entry, "memory_mib"),
                       bytes_in(entry, "context_mib"),
                       entry.at("capability"),
                       entry.at("processors"),
                       bytes_in(entry, "cache_mib")};
    (entry.at("model").get<std::string>() + " (simulated)").copy(card.name.data(), card.name.size() - 1);
    return {names.back(), card};
  }
  throw UsageError(
      fmt::format("{} is not one of {}, a size such as 48GiB, or CARD:SIZE", quote(name), join(names, ", ")));
}

}  // namespace

NamedCard parse_card(const std::string& text) {
  constexpr std::int64_t kMostCardBytes = std::int64_t{1} << 40U;
  const std::string name = lowercase(text);
  const std::size_t colon = name.find(':');
  const bool is_size = colon == std::string::npos && matches_any("[0-9]*[bgmt]", name);
  NamedCard named = card_named(is_size ? kPlainCard : name.substr(0, colon));
  if (!is_size && colon == std::string::npos) return named;
  named.card.memory_bytes = parse_size(is_size ? name : name.substr(colon + 1));
  if (named.card.memory_bytes <= named.card.context_bytes || named.card.memory_bytes > kMostCardBytes)
    throw UsageError(fmt::format("a card has more than its context of {}, and at most 1 TiB",
                                 roughly_size(named.card.context_bytes)));
  named.name = (is_size ? "" : named.name + ":") + format_size(static_cast<std::uint64_t>(named.card.memory_bytes));
  return named;
}

std::string describe_cards() {
  std::string text =
      fmt::format("{:11}{:>10}{:>10}  {:12}{}\n", "card", "memory", "context", "capability", "source of its size");
  for (const Json& entry : known_cards()) {
    text += fmt::format("{:11}{:>10}{:>10}  {:<12.1f}{}\n", entry.at("name").get<std::string>(),
                        roughly_size(bytes_in(entry, "memory_mib")), roughly_size(bytes_in(entry, "context_mib")),
                        entry.at("capability").get<double>() / 10, entry.at("source").get<std::string>());
  }
  return text +
         "For another card, give its size, as in --gpu 48GiB, or a card of its kind too, as in --gpu l4:44GiB.\n";
}

}  // namespace memprobe
