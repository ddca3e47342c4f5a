#include "supervisor/program/looks/model_names.h"

#include "supervisor/program/looks/live_blocks.h"
#include "supervisor/verdict/holders/holders.h"

namespace memprobe {
namespace {

bool is_index(std::string_view key) { return !key.empty() && key.find_first_not_of("0123456789") == key.npos; }

/// By its variable, or by its class if the way there would tell the user nothing.
KnownModule root_named(HolderPath path, const std::string& class_name) {
  constexpr std::size_t kMostStepsToRoot = 3;
  const auto is_unclear = [](const PathStep& step) {
    return step.kind == StepKind::nameless || step.kind > StepKind::item || step.text == kAnyKey;
  };
  if (path.empty() || path.size() > kMostStepsToRoot || path[0].is_of_library_call ||
      std::ranges::any_of(path, is_unclear))
    return {class_name, class_name};
  if (const std::size_t function = path[0].text.rfind("(): "); function != std::string::npos)
    path[0].text.erase(0, function + 4);
  if (typed_path(path) == "self") return {class_name, class_name};
  KnownModule root{typed_path(path)};
  for (PathStep& step : path) step.text = step.kind == StepKind::item && is_index(step.text) ? kAnyKey : step.text;
  root.pattern = typed_path(path);
  return root;
}

struct Children {
  std::size_t count = 0;
  std::map<std::string, std::size_t> numbered_by_class;

  /// The two linear layers around an activation are not.
  [[nodiscard]] bool are_alike(const std::string& class_name) const {
    const std::size_t alike = numbered_by_class.at(class_name);
    return alike > 2 || (alike == 2 && count == 2);
  }
};

KnownModule child_named(const heap::WalkedModule& child, const KnownModule& parent, const Children& siblings) {
  KnownModule own{parent.name,
                  parent.pattern,
                  "",
                  parent.layer,
                  parent.is_whole_model && siblings.count == 1,
                  parent.has_checkpoint_switch};
  if (matches_any("_orig_mod _*_wrapped_module", child.key)) return own;
  const std::string step = is_index(child.key) ? "[" + child.key + "]" : "." + child.key;
  const bool is_one_of_many = is_index(child.key) && siblings.are_alike(child.class_name);
  own.name += step;
  own.pattern += is_one_of_many ? "[*]" : step;
  if (is_one_of_many && own.layer == 0) own.layer = child.address;
  return own;
}

}  // namespace

KnownModels models_in(heap::HeapWalk& walk, const std::vector<LiveBlock>& blocks) {
  const std::vector<heap::WalkedModule> walked = walk.modules();
  std::vector<Children> children(walked.size());
  for (const heap::WalkedModule& one : walked) {
    if (!one.parent) continue;
    ++children[*one.parent].count;
    if (is_index(one.key)) ++children[*one.parent].numbered_by_class[one.class_name];
  }
  // Every module is in training mode as it is built.
  const bool has_graph = std::ranges::count(blocks, Role::activations, &LiveBlock::role) != 0;
  KnownModels models{.prefetch_factor = walk.prefetch_factor()};
  for (const heap::WalkedModule& one : walked) {
    KnownModule own = one.parent ? child_named(one, models.modules[walked[*one.parent].address], children[*one.parent])
                                 : root_named(walk.path_to(one.object), one.class_name);
    own.class_name = one.class_name;
    own.has_checkpoint_switch = own.has_checkpoint_switch || one.has_checkpoint_switch;
    own.has_trained = one.is_training && has_graph;
    if (!one.parent) {
      own.is_whole_model = own.name == own.pattern;
      own.layer = own.is_whole_model ? 0 : one.address;
    }
    models.modules[one.address] = std::move(own);
    for (const auto& [all, role] : {std::pair(&one.parameters, Role::parameters), {&one.state, Role::optimizer}}) {
      for (const heap::Extent data : *all) {
        if (const LiveBlock* block = block_around(blocks, data.begin); block != nullptr && block->site != kNoSite)
          models.shares[block->site].push_back(
              {role, one.address, std::min(block->bytes, static_cast<std::int64_t>(data.size))});
      }
    }
  }
  return models;
}

}  // namespace memprobe
