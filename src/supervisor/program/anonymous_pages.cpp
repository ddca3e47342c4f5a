#include "supervisor/program/anonymous_pages.h"

#include <algorithm>
#include <map>
#include <span>

#include "common/base/files.h"
#include "supervisor/program/job_processes.h"

namespace memprobe {
namespace {

constexpr std::size_t kMostRelativesRead = 4;

std::optional<std::int64_t> bytes_in(const std::string& text, const char* key) {
  const auto bytes = keyed_number(text, key);
  return bytes ? std::optional(static_cast<std::int64_t>(*bytes)) : std::nullopt;
}

void read_page_tables(AnonymousPages& pages) {
  const std::string text = process_file(pages.pid, "smaps_rollup");
  pages.resident_bytes = bytes_in(text, "Anonymous").value_or(0);
  pages.own_bytes = bytes_in(text, "Pss_Anon");
  pages.private_bytes = bytes_in(text, "Private_Dirty").value_or(0) - bytes_in(text, "Pss_Shmem").value_or(0);
  pages.may_map_shared_memory = true;
}

/// What one has beyond the other is its own.
void estimate_from(const AnonymousPages& read, AnonymousPages& pages) {
  const std::int64_t more = pages.resident_bytes - read.resident_bytes;
  pages.own_bytes = read.own_bytes ? std::optional(std::max<std::int64_t>(*read.own_bytes + more, 0)) : std::nullopt;
  pages.private_bytes = read.private_bytes + more;
}

void read_children(std::span<AnonymousPages> children) {
  std::ranges::sort(children, {}, &AnonymousPages::resident_bytes);
  const std::size_t groups = std::min(children.size(), kMostRelativesRead);
  for (std::size_t i = 0; i < groups; ++i) {
    const auto group = children.first(children.size() * (i + 1) / groups).subspan(children.size() * i / groups);
    AnonymousPages& middle = group[group.size() / 2];
    read_page_tables(middle);
    for (AnonymousPages& pages : group) estimate_from(middle, pages);
  }
}

}  // namespace

std::vector<AnonymousPages> anonymous_pages_of(const std::vector<pid_t>& processes) {
  std::map<std::string, std::vector<AnonymousPages>> families;
  std::map<pid_t, pid_t> parents;
  for (const pid_t pid : processes) {
    const std::string status = process_file(pid, "status");
    const std::optional<std::int64_t> bytes = bytes_in(status, "RssAnon");
    parents[pid] = static_cast<pid_t>(bytes_in(status, "PPid").value_or(0));
    families[layout_of(pid)].push_back(
        {pid, bytes.value_or(0), bytes, bytes.value_or(0), bytes_in(status, "RssShmem") != 0});
  }
  std::vector<AnonymousPages> all;
  for (auto& [layout, family] : families) {
    const auto is_oldest = [&, &members = family](const AnonymousPages& one) {
      return std::ranges::count(members, parents[one.pid], &AnonymousPages::pid) == 0;
    };
    if (const auto oldest = std::ranges::find_if(family, is_oldest); oldest != family.end())
      std::iter_swap(family.begin(), oldest);
    if (processes.size() > 1) family[0].may_map_shared_memory = true;  // it may have a worker's batches, untouched
    if (family.size() > 1) read_page_tables(family[0]);
    read_children(std::span(family).subspan(1));
    all.insert(all.end(), family.begin(), family.end());
  }
  return all;
}

}  // namespace memprobe
