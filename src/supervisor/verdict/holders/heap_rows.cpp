#include "supervisor/verdict/holders/heap_rows.h"

#include <algorithm>

#include "supervisor/heap/survey/holder_tree.h"
#include "supervisor/verdict/holders/holders.h"

namespace memprobe {
namespace {

/// Every import leaves tables of less than this.
constexpr std::int64_t kLeastListedOfLibrary = 1 << 20;
/// Among this many bytes of objects, the same goes for what the user's variables lead to.
constexpr std::int64_t kLeastBytesOfLargeImports = 32 << 20;
constexpr std::size_t kMostListedHolders = 200;

auto identity_of(const HeapHolder& row) {
  return std::tuple(row.holder.container, row.device, row.content, row.role, row.holder.kind);
}

std::string name_of_shared(const HeapHolder& row) {
  if (row.holder.kind == HoldingKind::native) return "native code";
  return row.sort == HolderSort::running_code ? "running code" : "imports, and many small holders";
}

HeapHolder row_of(const std::vector<heap::SurveyedPart>& parts) {
  HeapHolder row = std::ranges::max(parts, {}, [](const auto& one) { return one.row.amount.bytes; }).row;
  const std::int64_t largest_bytes = std::exchange(row.amount, {}).bytes;
  Holdings holdings;
  for (const heap::SurveyedPart& part : parts) {
    row.amount.add(part.row.amount);
    holdings.push_back({.bytes = part.row.amount.bytes, .paths = part.paths});
    if (part.paths.empty()) holdings.back().paths = {part.place};
  }
  // Otherwise the row stands for several containers.
  if (2 * largest_bytes <= row.amount.bytes) row.address = row.most_entries = row.holder.entries = 0;
  if (row.holder.kind == HoldingKind::view)
    row.holder.used_share = static_cast<double>(row.amount.used_bytes) / static_cast<double>(row.amount.bytes);
  if (parts[0].place.empty()) {
    row.holder.path = row.holder.container;
    return row;
  }
  // Nobody needs to know which of a model's layers, or of a record's fields, has the most.
  const bool ends_at_entries = row.content == Content::objects || row.role < Role::activations;
  const Holder common = common_holder(holdings, ends_at_entries);
  row.holder.path = common.path.empty() ? row.holder.container : common.path;
  for (const std::string_view step : {".base", "._base"}) {
    if (row.holder.kind == HoldingKind::view && row.holder.path.ends_with(step))
      row.holder.path.resize(row.holder.path.size() - step.size());
  }
  row.holder.is_of_library_call = parts[0].place[0].is_of_library_call;
  row.holder.is_by_pack_hook = common.is_by_pack_hook;
  if (row.sort == HolderSort::cache) return row;
  if (row.holder.path == row.holder.container && row.holder.entries > 1) {
    row.holder.path += "[*]";
  } else if (common.entries != 0 && row.holder.path.find("[*]") != std::string::npos) {
    row.holder.entries = row.most_entries != 0 ? row.holder.entries : common.entries;
  }
  return row;
}

}  // namespace

Heap heap_of(heap::Survey survey, const ResidentAccount& kernel) {
  std::map<std::pair<decltype(identity_of({})), HolderSort>, std::vector<heap::SurveyedPart>> alike;
  for (heap::SurveyedPart& part : survey.parts) {
    part.row.holder.container = part.place.empty() ? name_of_shared(part.row) : start_of_container(part.place);
    alike[{identity_of(part.row), part.row.sort}].push_back(std::move(part));
  }
  Heap heap{std::move(survey.account), {}, std::move(survey.torch), survey.objects};
  ResidentAccount& account = heap.account;
  if (kernel.resident_bytes != 0) {
    account.resident_bytes = kernel.resident_bytes;
    account.file_bytes = kernel.file_bytes;
  }
  for (const auto& [identity, parts] : alike) heap.holders.push_back(row_of(parts));
  const std::int64_t rest =
      account.resident_bytes - account.file_bytes - account.static_bytes - heap.live_bytes() + account.untouched_bytes;
  // A running process has moved on since each of these was read.
  account.allocator_bytes = std::min(account.allocator_bytes, std::max<std::int64_t>(rest, 0));
  account.untouched_bytes += std::max<std::int64_t>(-rest, 0);
  account.unexplained_bytes = std::max<std::int64_t>(rest - account.allocator_bytes, 0);
  return heap;
}

std::vector<HeapHolder> listed_holders(std::vector<HeapHolder> holders) {
  std::ranges::stable_sort(holders, std::greater(), [](const HeapHolder& row) {
    const std::int64_t change = std::abs(row.change_bytes.value_or(0));
    return std::pair(change >= heap::kLeastHolderBytes ? change : 0, row.weight());
  });
  std::int64_t object_bytes = 0;
  for (const HeapHolder& row : holders) object_bytes += row.content == Content::objects ? row.amount.bytes : 0;
  std::vector<HeapHolder> listed;
  std::map<std::string, HeapHolder> rests;
  for (HeapHolder& row : holders) {
    const bool may_be_of_imports = row.sort == HolderSort::library ||
                                   (row.content == Content::objects && object_bytes > kLeastBytesOfLargeImports);
    const std::int64_t least = may_be_of_imports ? kLeastListedOfLibrary : heap::kLeastHolderBytes;
    const bool is_large = std::max(row.amount.bytes, std::abs(row.change_bytes.value_or(0))) >= least;
    if (is_large && row.sort != HolderSort::small_ones && listed.size() < kMostListedHolders) {
      listed.push_back(std::move(row));
      continue;
    }
    HeapHolder& rest = rests[row.device];
    rest = {{},
            HolderSort::small_ones,
            row.device == "cpu" ? Content::objects : row.content,
            Role::other,
            row.device,
            rest.amount,
            0,
            0,
            rest.change_bytes};
    rest.holder.container = rest.holder.path = name_of_shared(rest);
    rest.amount.add(row.amount);
    rest.amount.count = 0;
    if (row.change_bytes) rest.change_bytes = rest.change_bytes.value_or(0) + *row.change_bytes;
  }
  for (auto& [device, rest] : rests) listed.push_back(std::move(rest));
  return listed;
}

void add_changes(const std::vector<HeapHolder>& before, std::vector<HeapHolder>& now) {
  std::vector<HeapHolder> unmatched = before;
  const auto match_by = [&](const auto& is_same) {
    for (HeapHolder& row : now) {
      const auto old = std::ranges::find_if(unmatched, [&](const HeapHolder& one) { return is_same(one, row); });
      if (row.change_bytes || old == unmatched.end()) continue;
      row.change_bytes = row.amount.bytes - old->amount.bytes;
      unmatched.erase(old);
    }
  };
  match_by([](const HeapHolder& one, const HeapHolder& other) { return identity_of(one) == identity_of(other); });
  // It may be held in another way by now, or by another path.
  match_by([](const HeapHolder& one, const HeapHolder& other) {
    return (one.holder.container == other.holder.container || (one.address != 0 && one.address == other.address)) &&
           one.device == other.device && one.content == other.content;
  });
  for (HeapHolder& row : now) row.change_bytes = row.change_bytes.value_or(row.amount.bytes);
  for (HeapHolder& gone : unmatched) {
    gone.change_bytes = -std::exchange(gone.amount, {}).bytes;
    gone.holder.entries = 0;
    now.push_back(std::move(gone));
  }
}

std::string advice_for(const HeapHolder& row) {
  if (row.amount.bytes == 0 || row.holder.kind == HoldingKind::native) return "";
  if (row.sort == HolderSort::optimizer)
    return "no model has these parameters any more, but this optimizer does. Delete it too";
  if (row.holder.container == "Out" || row.holder.container.find(".user_ns_hidden") != std::string::npos)
    return "IPython keeps the value of each cell. Run %reset -f out, and for the last three values also "
           "get_ipython().user_ns_hidden.update(_='', __='', ___='')";
  // One look cannot tell whether a step is over.
  std::string advice = row.holder.kind == HoldingKind::graph
                           ? "an autograd graph lives as long as its result. Unless a backward pass is still to "
                             "come, keep only the .detach() or .item() of that"
                           : advice_for(row.holder);
  if (row.sort != HolderSort::cache) return advice;
  return (advice.empty() ? "" : advice + ". ") + "Its cache_clear() frees them, and a lower maxsize keeps fewer";
}

}  // namespace memprobe
