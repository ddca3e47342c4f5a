#include "supervisor/program/walk_message.h"

#include <sstream>

#include "common/base/text.h"
#include "supervisor/program/program_listener.h"

namespace memprobe {
namespace {

bool read_text(std::string_view& message, std::string& text) {
  std::uint16_t length = 0;
  if (!read_record(message, length) || message.size() < length) return false;
  text = message.substr(0, length);
  message.remove_prefix(length);
  return true;
}

bool read_path(std::string_view& message, HolderPath& path) {
  std::uint32_t steps = 0;
  if (!read_record(message, steps)) return false;
  for (StepRecord record; path.size() < steps;) {
    std::string text;
    if (!read_record(message, record) || !read_text(message, text)) return false;
    path.push_back({record.kind, printable(text), record.entries, record.is_librarys});
  }
  return true;
}

bool read_idle_variable(std::string_view& message, std::map<std::uint32_t, IdleVariable>& variables) {
  IdleRecord record;
  IdleVariable variable;
  std::string lines;
  if (!(read_record(message, record) && read_text(message, variable.name) && read_text(message, variable.file) &&
        read_text(message, variable.function) && read_text(message, lines)))
    return false;
  std::istringstream numbers(lines);
  numbers >> variable.last_line;
  for (int line = 0; numbers >> line;) variable.lines.insert(line);
  variables[record.variable] = std::move(variable);
  return true;
}

}  // namespace

std::optional<Walk> read_walk(std::string_view message) {
  WalkRecord record;
  if (!read_record(message, record)) return std::nullopt;
  std::vector<std::pair<HoldingRecord, Holding>> holdings;
  for (HoldingRecord held; holdings.size() < record.holdings;) {
    if (!read_record(message, held) || held.kind > HoldingKind::native || held.role > Role::other) return std::nullopt;
    Holding holding{held.kind, held.bytes, held.used_bytes, held.blocks, std::vector<HolderPath>(held.paths),
                    {},        held.role};
    if (!std::ranges::all_of(holding.paths, [&](HolderPath& path) { return read_path(message, path); }))
      return std::nullopt;
    holdings.emplace_back(held, std::move(holding));
  }
  std::map<std::uint32_t, IdleVariable> idle;
  for (std::uint32_t count = 0; count < record.idle_variables; ++count) {
    if (!read_idle_variable(message, idle)) return std::nullopt;
  }
  Walk walk{record.number, record.is_for_peak, record.live_bytes, {}, record.space};
  for (auto& [held, holding] : holdings) {
    if (idle.contains(held.variable)) holding.idle = idle[held.variable];
    walk.sites.try_emplace(held.site, SiteHoldings{held.site_bytes, held.is_settled})
        .first->second.holdings.push_back(std::move(holding));
  }
  return walk;
}

}  // namespace memprobe
