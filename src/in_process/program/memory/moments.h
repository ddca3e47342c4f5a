#pragma once

// Under `--peak`, the highest moment of each line and what the large sites held then. A saving lowers the peak only as
// far as the highest of those that it leaves. The caller holds `history_mutex`.

#include "in_process/program/memory/history.h"

namespace memprobe::guard {

/// Whether a site holds enough to matter to a saving; and whether it ever did.
bool is_large_site(const CountedSite& site);
bool was_large_site(const CountedSite& site);
std::span<const std::uint32_t> sites_that_were_large();

/// For after a block of that site has been counted.
void note_moment(const CountedSite& site, std::uint32_t python_stack);
/// It is at the line of the latest block.
void note_moment_of_walk(Space space);

std::uint32_t changed_moments(Space space);
void send_changed_moments(Space space, Connection& connection);
void mark_moments_as_sent(Space space);
void forget_moments_after_fork();

}  // namespace memprobe::guard
