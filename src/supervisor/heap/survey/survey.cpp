#include "supervisor/heap/survey/survey.h"

#include <fmt/format.h>

#include <set>

#include "common/base/text.h"
#include "common/layouts/torch_layout.h"
#include "supervisor/heap/survey/full_walk.h"
#include "supervisor/heap/survey/holder_tree.h"
#include "supervisor/heap/survey/tensor_roles.h"

namespace memprobe::heap {
namespace {

constexpr std::size_t kPathsPerPart = 16;
/// Each path to a small part costs as much as one to a large part, and says less.
constexpr std::int64_t kLeastBytesForAllPaths = 1 << 20;

/// A running process makes tensors after the walk has passed the variable that then holds them. This returns the data
/// of the pieces without a variable that has one a moment later, or has gone.
std::set<Address> passing_pieces(FullWalk& walk, const HolderTree& tree, const Pace& pace) {
  constexpr std::size_t kMostObjectsAgain = 300'000;
  constexpr int kMostReadings = 3;
  std::map<Address, const Piece*> doubted;
  for (const Piece& piece : walk.sizes.pieces()) {
    if (piece.content != Content::objects && tree.is_unreached(tree.holder_of(piece.object)))
      doubted[piece.extent.begin] = &piece;
  }
  std::set<Address> passing;
  const auto take_passing = [&](const auto& is_passing) {
    std::int64_t bytes = 0;
    std::erase_if(doubted, [&](const auto& entry) { return is_passing(entry) && passing.insert(entry.first).second; });
    for (const auto& [data, piece] : doubted) bytes += piece->amount.live_bytes();
    return bytes;
  };
  const auto has_gone = [&](const auto& entry) {
    const WalkedObject& object = walk.graph.objects()[entry.second->object];
    if (is_pythons(object.kind)) return walk.python.kind_of(object.address) != object.kind;
    return !walk.torch.is_live_storage(object.address) ||
           torch_layout::content_of(walk.memory, object.address) != entry.first;
  };
  for (int count = 0; count < kMostReadings; ++count) {
    const std::size_t before = passing.size();
    walk.memory.forget_all();
    if (take_passing(has_gone) < kLeastBytesForAllPaths) break;
    const std::size_t first_objects = walk.graph.objects().size();
    FullWalk again(
        walk.memory.image(), walk.python.place,
        [&](std::size_t objects) { return objects < kMostObjectsAgain && pace(first_objects); },
        CachedMemory::kUsualBytes);
    again.variables.walk_from_programs();
    again.variables.walk_from_temporaries();
    std::set<Address> reached;
    for (const Piece& piece : again.sizes.pieces()) reached.insert(piece.extent.begin);
    take_passing([&](const auto& entry) { return reached.contains(entry.first); });
    if (passing.size() == before) break;
  }
  return passing;
}

/// Sums the bytes by holder, and finds paths to them.
class Parts {
 public:
  Parts(FullWalk& walk, bool saw_all, bool may_change, const Pace& pace)
      : walk_(walk),
        tree_(walk.heap(), walk.graph, walk.paths, walk.sizes),
        roles_(walk.heap(), walk.graph),
        saw_all_(saw_all),
        passing_(may_change && saw_all ? passing_pieces(walk, tree_, pace) : std::set<Address>()) {}

  void add_to(Survey& survey) {
    visit_all(
        [&](const Key& key, std::uint32_t /*object*/, const HeldAmount& amount) { sum_of(key).amount.add(amount); });
    visit_all(
        [&](const Key& key, std::uint32_t object, const HeldAmount& amount) { sample(sum_of(key), object, amount); });
    for (const auto& [key, sum] : sums_) {
      if (sum.amount.bytes > 0) survey.parts.push_back(part_of(key, sum));
      if (key.device == 0) survey.account.untouched_bytes += sum.amount.absent_bytes;
    }
    add_mapped_files(survey.account);
  }

 private:
  struct Key {
    std::uint32_t holder = 0;
    Content content = Content::objects;
    std::uint16_t device = 0;
    Role role = Role::other;
    HoldingKind kind = HoldingKind::plain;
    bool has_lost_its_model = false;

    auto operator<=>(const Key&) const = default;  // NOLINT(modernize-use-nullptr): the compiler writes that 0
  };

  struct Sum {
    HeldAmount amount;
    std::int64_t passed_bytes = 0;
    std::vector<std::uint32_t> samples;
  };

  [[nodiscard]] Key key_of(std::uint32_t object, bool is_view, bool is_passing) const {
    const std::optional<HoldingKind> kind = kind_by_paths(walk_.graph.objects()[object].through, is_view, saw_all_);
    if (!kind || is_passing) return {.holder = HolderTree::running_code};
    const std::uint32_t holder = tree_.holder_of(object);
    if (holder < HolderTree::shared_count)
      return {.holder = holder, .kind = holder == HolderTree::native_code ? HoldingKind::native : HoldingKind::plain};
    return {.holder = holder, .kind = *kind};
  }

  [[nodiscard]] Key key_of(const Piece& piece) const {
    const bool is_view = piece.amount.used_bytes > 0 && 2 * piece.amount.used_bytes <= piece.amount.bytes &&
                         (piece.content != Content::objects || !walk_.graph.objects()[piece.object].is_used);
    Key key = key_of(piece.object, is_view, passing_.contains(piece.extent.begin));
    key.content = piece.content;
    key.device = piece.device;
    if (piece.content != Content::tensors) return key;
    key.role = roles_.of(piece.extent.begin, key.kind == HoldingKind::graph);
    key.has_lost_its_model = key.role == Role::parameters && !roles_.is_in_a_model(piece.extent.begin) &&
                             walk_.graph.objects()[tree_.object_of(key.holder)].kind == ObjectKind::optimizer;
    return key;
  }

  /// The tensors of a checkpoint lie in one storage for the whole file, whose other pages nobody needs.
  static HeldAmount amount_of(const Piece& piece, const Key& key) {
    const bool is_rest_of_file = key.kind == HoldingKind::native && piece.amount.mapped_bytes == piece.amount.bytes &&
                                 std::cmp_less(piece.amount.bytes, piece.extent.size);
    return is_rest_of_file || piece.amount.bytes <= 0 ? HeldAmount() : piece.amount;
  }

  template <typename Visit>
  void visit_all(Visit visit) {
    for (std::uint32_t object = 1; object < walk_.graph.objects().size(); ++object) {
      if (const std::uint64_t bytes = walk_.sizes.small_bytes_of(object))
        visit(key_of(object, false, false), object, HeldAmount{.bytes = static_cast<std::int64_t>(bytes)});
    }
    for (const Piece& piece : walk_.sizes.pieces()) visit(key_of(piece), piece.object, amount_of(piece, key_of(piece)));
  }

  Sum& sum_of(const Key& key) {
    if (latest_ == nullptr || latest_->first != key) latest_ = &*sums_.try_emplace(key).first;
    return latest_->second;
  }

  static void sample(Sum& sum, std::uint32_t object, const HeldAmount& amount) {
    const auto count = static_cast<std::int64_t>(sum.amount.bytes >= kLeastBytesForAllPaths ? kPathsPerPart : 0);
    sum.passed_bytes += amount.bytes;
    while (std::ssize(sum.samples) < count &&
           sum.passed_bytes > sum.amount.bytes / (2 * count) * (2 * std::ssize(sum.samples) + 1))
      sum.samples.push_back(object);
  }

  /// A back end from another package has the last type, under the name that it has chosen.
  std::string device_name(std::uint16_t device) {
    const unsigned type = device & UINT8_MAX;
    const auto index = static_cast<std::int8_t>(device >> 8U);
    PythonObjects& python = walk_.python;
    std::string name = type < torch_layout::kDeviceTypes.size()
                           ? torch_layout::kDeviceTypes.at(type)
                           : printable(python.text_of(python.entry_named(
                                 python.globals_of("torch.utils.backend_registration"), "_privateuse1_backend_name")));
    if (name.empty()) name = "privateuseone";
    return device == 0 || index < 0 ? name : fmt::format("{}:{}", name, index);
  }

  SurveyedPart part_of(const Key& key, const Sum& sum) {
    SurveyedPart part{
        {.holder = {.kind = key.kind},
         .sort = key.holder == HolderTree::running_code ? HolderSort::running_code : HolderSort::small_ones,
         .content = key.content,
         .role = key.role,
         .device = device_name(key.device),
         .amount = sum.amount}};
    if (key.kind == HoldingKind::native) part.row.sort = HolderSort::library;
    if (key.holder < HolderTree::shared_count) return part;
    const WalkedObject& object = walk_.graph.objects()[tree_.object_of(key.holder)];
    if (!places_.contains(key.holder)) places_[key.holder] = walk_.paths.path_to(tree_.object_of(key.holder));
    part.place = places_[key.holder];
    const bool is_of_library =
        object.tier == Tier::library_frames || object.tier == Tier::libraries || object.tier == Tier::unreached;
    part.row.sort = is_of_library ? HolderSort::library : HolderSort::users;
    if (key.kind == HoldingKind::cycle) return part;
    if (object.kind == ObjectKind::lru_cache) part.row.sort = HolderSort::cache;
    if (key.has_lost_its_model) part.row.sort = HolderSort::optimizer;
    const std::uint64_t entries = walk_.graph.walked_entries_of(object);
    if (!tree_.is_open(key.holder)) part.row.holder.entries = static_cast<std::uint32_t>(entries & INT32_MAX);
    if (!tree_.is_open(key.holder) && entries != 0) part.row.address = object.address;
    part.row.most_entries = most_entries_of(walk_.python, object.address, object.kind);
    if (is_of_library && key.content == Content::objects) return part;
    for (std::size_t i = 0; i < sum.samples.size(); ++i)
      part.paths.push_back(i != 0 && sum.samples[i] == sum.samples[i - 1] ? part.paths.back()
                                                                          : walk_.paths.path_to(sum.samples[i]));
    return part;
  }

  /// Their absent pages are not untouched live ones.
  void add_mapped_files(ResidentAccount& account) {
    std::map<std::pair<std::string, Role>, MappedFile> files;
    for (const Piece& piece : walk_.sizes.pieces()) {
      const Key key = key_of(piece);
      const HeldAmount amount = amount_of(piece, key);
      const Region* region = extent_at(walk_.pages.regions(), piece.extent.begin);
      if (amount.mapped_bytes <= 0 || region == nullptr) continue;
      MappedFile& file = files.try_emplace({region->file, key.role}, MappedFile{region->file, key.role}).first->second;
      file.bytes += amount.mapped_bytes;
      file.resident_bytes += std::max<std::int64_t>(amount.mapped_bytes - amount.absent_bytes, 0);
      account.untouched_bytes -= std::min(amount.absent_bytes, amount.mapped_bytes);
    }
    for (auto& [key, file] : files) account.mapped_files.push_back(std::move(file));
    std::ranges::stable_sort(account.mapped_files, std::greater(), &MappedFile::resident_bytes);
  }

  FullWalk& walk_;
  HolderTree tree_;
  TensorRoles roles_;
  bool saw_all_;
  std::set<Address> passing_;
  std::map<Key, Sum> sums_;
  std::pair<const Key, Sum>* latest_ = nullptr;
  std::map<std::uint32_t, HolderPath> places_;
};

}  // namespace

std::optional<Survey> survey(const MemoryImage& image, const SurveyRequest& request, const Pace& pace) {
  FullWalk walk(image, request.python, pace, request.cache_bytes, request.own_packages);
  walk.variables.walk_from_oldest_of_users();
  const bool sees_all = walk.sizes.bytes_so_far() < request.enough_bytes;
  if (sees_all) {
    walk.variables.walk_from_oldest_of_libraries();
    walk.walk_the_rest();
  }
  walk.graph.allow_for_unseen_references(sees_all);
  if (sees_all) walk.graph.confirm_garbage();
  if (walk.graph.was_stopped()) return std::nullopt;
  walk.sizes.settle(walk.graph);
  PythonObjects& python = walk.python;
  Survey result{
      .account = walk.pages.account(),
      .torch = printable(python.text_of(python.entry_named(python.globals_of("torch.version"), "__version__"))),
      .objects = walk.graph.objects().size()};
  result.account.allocator_bytes = walk.chunks.resident_free_bytes();
  Parts(walk, sees_all, request.may_change, pace).add_to(result);
  return result;
}

}  // namespace memprobe::heap
