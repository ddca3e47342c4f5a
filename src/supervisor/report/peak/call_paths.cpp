#include "supervisor/report/peak/call_paths.h"

#include "supervisor/report/peak/peak_rows.h"
#include "supervisor/verdict/layers/library_frames.h"

namespace memprobe {

Stack call_path_of(const PeakSite& site) {
  Stack path(site.python_stack.rbegin(), site.python_stack.rend());
  if (!site.operator_name.empty()) {
    const auto own_frames =
        std::mismatch(site.forward_stack.rbegin(), site.forward_stack.rend(), path.begin(), path.end()).first;
    path.push_back({"backward pass of"});
    path.insert(path.end(), own_frames, site.forward_stack.rend());
    path.push_back({"backward of " + site.operator_name});
  }
  if (!std::ranges::all_of(path, is_wrapper_frame)) std::erase_if(path, is_wrapper_frame);
  if (path.empty()) path.push_back({native_place_of(site)});
  return path;
}

Stack module_path_of(const PeakModule& module) {
  const bool is_after = module.name.starts_with(kAfterModule);
  const std::string name = module.name.substr(is_after ? kAfterModule.size() : 0);
  Stack path;
  for (const std::string& step : split(name, '.')) path.push_back({step});
  if (is_after) path.back().function.insert(0, kAfterModule);
  if (!is_after) path.back().source = module.class_name;
  return path;
}

}  // namespace memprobe
