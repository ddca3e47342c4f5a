#pragma once

// The counted mappings, and how much of each is live. Touching a page calls nothing, so the kernel is asked.

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

std::span<Mapped> mapped_within(Counts& counts, AddressRange pages);

/// One that `is_fresh` has no touched pages yet.
void add_mapping(Counts& counts, Mapped one, bool is_fresh);
/// Returns the last mapping that the pages were part of.
std::optional<Mapped> remove_mapped_pages(Counts& counts, AddressRange pages);
void discard_mapped_pages(Counts& counts, AddressRange pages);
/// Makes a mapping of their own of those of the pages that lie in one with the first, and returns it.
Mapped* set_apart(Counts& counts, AddressRange pages);

/// Those of memory that have that form or a later one.
void recount_mappings(Counts& counts, MappingSize least);
/// Those of files. That takes far longer.
void recount_files(Counts& counts);

}  // namespace memprobe::guard
