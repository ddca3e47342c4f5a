#include "supervisor/report/peak/peak_rows.h"

#include <fmt/format.h>

#include "common/base/python_files.h"
#include "supervisor/report/finding_lines.h"
#include "supervisor/verdict/frames.h"
#include "supervisor/verdict/layers/library_frames.h"
#include "supervisor/verdict/layers/modules.h"

namespace memprobe {
namespace {

constexpr std::size_t kMostPeakSourceLength = 70;

/// The line that made a node says more than the one that started the backward pass. But all gradients are one row.
const Stack& telling_stack(const PeakSite& site) {
  return site.forward_stack.empty() || site.role == Role::gradients ? site.python_stack : site.forward_stack;
}

std::string key_of_row(const PeakSite& site) {
  const Stack& stack = telling_stack(site);
  if (stack.empty()) return native_place_of(site);
  std::string key = users_line(stack);
  if (site.role < Role::activations) return key;
  for (const Frame& frame : library_frames_of(stack).innermost) key += line_of(frame, frame.file);
  return key + site.module + work_of(site);
}

/// A model has its parameters, and the running step its activations.
bool says_more_than_module(const Holder& holder, const PeakSite& site) {
  if (holder.kind == HoldingKind::native) return false;
  if (site.module.empty() || site.role >= Role::tensors) return true;
  if (site.role == Role::activations) return !holder.is_of_library_call;
  return holder.kind != HoldingKind::plain || holder.path.starts_with("the lru_cache");
}

std::string details_of(const PeakRow& row) {
  Words parts;
  const PeakSite& largest = *row.largest;
  const char* thing = largest.role != Role::other ? "tensor" : (largest.elements.dtype.empty() ? "block" : "array");
  if (row.blocks > 1)
    parts.push_back((row.is_sampled ? "about " : "") + counted(static_cast<std::size_t>(row.blocks), thing));
  if (!largest.elements.dtype.empty())
    parts.push_back((row.blocks > 1 ? "up to " : "") + describe_elements(largest.elements));
  const auto most = std::ranges::max_element(row.bytes_by_holder, {}, [](const auto& one) { return one.second; });
  if (most != row.bytes_by_holder.end() && 4 * most->second >= 3 * row.bytes) parts.push_back("held by " + most->first);
  if (row.library_lines.size() > 1) parts.push_back(fmt::format("from {} lines such as", row.library_lines.size()));
  return join(parts, ", ");
}

}  // namespace

bool is_of_import(const PeakSite& site) {
  const auto own = std::ranges::find_if(site.python_stack, is_users_python_frame);
  return site.role == Role::other && std::any_of(site.python_stack.begin(), own, [](const Frame& one) {
           return one.file.starts_with("<frozen importlib");
         });
}

std::string place_in(const Stack& stack) {
  const auto own = std::ranges::find_if(stack, is_users_python_frame);
  if (own == stack.end()) return "";
  return fmt::format("{}  {}", line_of(*own, from_here(own->file)), abbreviate(own->source, kMostPeakSourceLength));
}

std::string native_place_of(const PeakSite& site) {
  const auto own = std::ranges::find_if(site.stack, is_users_native_frame);
  const Frame* frame = own != site.stack.end() ? &*own : allocating_frame(site.stack);
  if (frame == nullptr) return site.role == Role::other ? "imports, and many small sites" : "many small sites";
  return fmt::format("{} ({})", frame->function,
                     frame->file.empty() ? frame->module : fmt::format("{}:{}", from_here(frame->file), frame->line));
}

/// One function of `torch.nn.functional` may make several nodes.
std::string work_of(const PeakSite& site) {
  if (site.operator_name.empty()) return "";
  std::string name = site.operator_name;
  for (const Frame& frame : site.forward_stack) {
    if (path_among_packages(frame.file) != "torch/nn/functional.py") break;
    name = frame.function;
  }
  return "backward of " + name;
}

Words PeakRow::lines() const {
  const Stack& stack = telling_stack(*largest);
  const LibraryFrames library = library_frames_of(stack);
  Words places;
  for (const Frame& frame : library.innermost) places.push_back(describe_library_frame(frame));
  Words callers = library.callers.empty() ? Words() : Words{join(library.callers, ", ")};
  if (const std::string own = place_in(stack); !own.empty()) callers.push_back(own);
  if (!callers.empty()) places.push_back((places.empty() ? "" : "from ") + join(callers, ", from "));
  if (places.empty()) places.push_back(stack.empty() ? native_place_of(*largest) : describe_library_frame(stack[0]));
  Words title{module, largest->role == Role::gradients ? "" : work_of(*largest), details_of(*this)};
  std::erase(title, "");
  const bool leads = !module.empty() || title.size() > 1 || places.size() > 1;
  if (!title.empty()) places.insert(leads ? places.begin() : places.end(), join(title, ", "));
  return places;
}

std::vector<PeakRow> peak_rows(const Peak& peak) {
  std::map<std::pair<Role, std::string>, std::size_t> positions;
  std::vector<PeakRow> rows;
  static const PeakSite kRest;
  for (const PeakSite& site : peak.sites) {
    const bool is_rest = site.role == Role::other && site.change_bytes.value_or(0) == 0 &&
                         (is_of_import(site) || key_of_row(site) == key_of_row(kRest));
    const auto [entry, is_new] = positions.try_emplace({site.role, key_of_row(is_rest ? kRest : site)}, rows.size());
    PeakRow& row = is_new ? rows.emplace_back(PeakRow{.largest = is_rest ? &kRest : &site, .module = site.module})
                          : rows[entry->second];
    row.bytes += site.bytes;
    row.change_bytes += site.change_bytes.value_or(0);
    if (is_rest) continue;
    row.blocks += site.blocks;
    if (const Stack library = library_frames_of(telling_stack(site)).innermost; !library.empty())
      row.library_lines.insert(line_of(library[0], library[0].file));
    row.is_sampled = row.is_sampled || site.is_sampled;
    row.module = common_module(row.module, site.module);
    if (site.bytes * row.largest->blocks > row.largest->bytes * site.blocks) row.largest = &site;
    if (const std::optional<Holder>& holder = site.holder; holder && says_more_than_module(*holder, site))
      row.bytes_by_holder[holder->path + (holder->other_path.empty() ? "" : " and " + holder->other_path)] +=
          site.bytes;
  }
  std::ranges::stable_sort(rows, std::greater(),
                           [](const PeakRow& row) { return std::pair(std::abs(row.change_bytes), row.bytes); });
  return rows;
}

}  // namespace memprobe
