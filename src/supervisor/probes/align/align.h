#pragma once

#include "supervisor/probes/subcommand.h"
#include "supervisor/verdict/case.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

struct AlignOptions {
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> alignments;
  std::vector<Allocator> allocators;
  std::optional<std::uint64_t> samples;
  std::vector<Loader> loaders;
  std::string executorch;
  std::string malloc;
  std::string file;
  std::uint64_t file_bytes = 0;
  std::optional<std::uint64_t> offset_bytes;
};

inline Words loader_names() { return {"file", "mmap"}; }

Subcommand align_command(AlignOptions& align);

std::vector<Case> plan_align(const AlignOptions& options, const Catalog& catalog, const Settings& settings);

/// Fails when any block missed the alignment; reports how far aligning it up would overrun.
void judge_align(const Work& work, const Observation& observation, Result& result);

}  // namespace memprobe
