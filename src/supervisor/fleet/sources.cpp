#include "supervisor/fleet/sources.h"

#include <algorithm>

#include "common/base/errors.h"

namespace memprobe {
namespace {

bool is_hidden(const std::filesystem::path& name) { return name.string().starts_with('.'); }

}  // namespace

std::vector<Source> sources_under(const Words& paths) {
  namespace fs = std::filesystem;
  using Kind = Source::Kind;
  std::vector<Source> sources;
  std::error_code error;
  for (const std::string& path : paths) {
    if (path != "-" && !fs::exists(path, error)) throw UsageError(quote(path) + " does not exist");
    if (path == "-" || !fs::is_directory(path, error)) {
      sources.push_back({path});
      continue;
    }
    const auto first = std::ssize(sources);
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path)) {
      if (entry.is_directory(error) && !entry.is_symlink(error)) continue;
      const fs::path inner = entry.path().lexically_relative(path);
      Kind kind = entry.is_regular_file(error) ? Kind::in_folder : Kind::not_a_file;
      if (std::any_of(inner.begin(), inner.end(), is_hidden))
        kind = kind == Kind::in_folder && !is_hidden(inner.filename()) ? Kind::in_hidden_folder : Kind::hidden;
      sources.push_back({entry.path(), kind});
    }
    std::sort(sources.begin() + first, sources.end(), [](const Source& a, const Source& b) { return a.path < b.path; });
  }
  return sources;
}

void LogFinder::add_report(const std::filesystem::path& report, const std::string& host) {
  const std::filesystem::path folder = report.parent_path();
  hosts_[folder / report.stem()] = host;
  for (const std::string& name : {host, host.substr(0, host.find('.'))}) {
    hosts_[folder / name] = host;
    if (folder.filename() == name) hosts_[folder / ""] = host;
  }
}

const std::string* LogFinder::host_of(const std::filesystem::path& log) const {
  if (log.extension() == ".json" || log.extension() == ".jsonl") return nullptr;
  // An extension with a number in it may name another host.
  for (std::filesystem::path start = log;
       start.has_extension() && start.extension().string().find_first_of("0123456789") == std::string::npos;) {
    if (const auto found = hosts_.find(start.replace_extension()); found != hosts_.end()) return &found->second;
  }
  const auto found = hosts_.find(log.parent_path() / "");
  return found == hosts_.end() ? nullptr : &found->second;
}

}  // namespace memprobe
