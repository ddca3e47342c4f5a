#include "in_process/program/counting/growth/gains.h"

#include "in_process/program/counting/sites.h"

namespace memprobe::guard {

bool write_gains_if_due(Counts& counts) {
  constexpr std::int64_t kLeastGainBytes = 8 << 20;
  constexpr std::int64_t kLeastBytesOfSite = 32 << 10;
  History& history = counts.history;
  const std::int64_t gained = live_bytes_in(kHostSpace) - history.first_live_bytes;
  if (gained < history.written_gain + std::max(kLeastGainBytes, history.written_gain / 64)) return false;
  history.written_gain = gained;
  const std::span<CountedSite> sites = counts.sites();
  const auto gain_of = [](const CountedSite& site) {
    return site.kind < BlockKind::device_tensor ? site.bytes - site.first_bytes : 0;
  };
  GainsRecord record{static_cast<double>(now_nanoseconds()) / 1e9};
  for (std::uint32_t site = 0; site < sites.size(); ++site) {
    if (gain_of(sites[site]) >= kLeastBytesOfSite) describe_site(counts, site), ++record.sites;
  }
  counts.own.outbox.add(CountsPart::gains, record);
  for (std::uint32_t site = 0; site < sites.size(); ++site) {
    if (gain_of(sites[site]) >= kLeastBytesOfSite)
      counts.own.outbox.add(SiteGain{site, gain_of(sites[site]), sites[site].block_bytes});
  }
  return true;
}

}  // namespace memprobe::guard
