#pragma once

#include "common/base/text.h"
#include "memprobe/report.h"

namespace memprobe {

/// "parameters", "arrays", or "tensors on cuda:0".
std::string what_is_held(const HeapHolder& row);
std::string name_in(const HeapHolder& row);
/// How many, and how much of them is mapped or shared.
std::string details_of(const HeapHolder& row);

struct HolderLine {
  std::string figures;  ///< as wide in each line
  std::string holder;
  std::string advice;  ///< unless an earlier line has the same
};

/// The rows that matter.
std::vector<HolderLine> holder_lines(const std::vector<HeapHolder>& holders);
/// Those for `held_at_end`, if a cache, a library or garbage holds much of the peak.
std::vector<HolderLine> lines_on_the_end(const Peak& peak);

/// The whole job's size, if the result is the first of several processes.
std::string describe_inspected_job(const Result& result);

/// Workers that have the same large holders, the same verdict and about the same size share a group.
std::vector<std::vector<const Result*>> alike_processes(const std::vector<const Result*>& results);

}  // namespace memprobe
