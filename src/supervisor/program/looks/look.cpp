#include "supervisor/program/looks/look.h"

#include <algorithm>

#include "supervisor/program/looks/live_blocks.h"
#include "supervisor/program/looks/model_names.h"
#include "supervisor/program/looks/site_holdings.h"
#include "supervisor/program/looks/whole_look.h"

namespace memprobe {
namespace {

/// A process waits for no more objects than these: for a moment, which is soon gone, and for growth, which lasts.
constexpr std::size_t kMostHeldObjectsAtMoment = 1'500'000;
constexpr std::size_t kMostHeldObjects = 200'000;
/// What a walk over all objects could not explain must grow by this factor to call for another.
constexpr double kGrowthBetweenFullWalks = 4;

/// The operator that is making the new block holds its other results, which are the newest blocks of its other sites.
void mark_unfinished(std::vector<WantedBlock>& wanted, const LiveBlock* new_block, bool is_of_a_moment) {
  std::map<std::uint32_t, WantedBlock*> newest;
  for (WantedBlock& block : wanted) {
    block.is_unfinished = (new_block != nullptr && block.address == new_block->address) ||
                          (is_of_a_moment && block.maker == Maker::backward_pass);
    if (!is_of_a_moment || new_block == nullptr || block.python_stack != new_block->python_stack ||
        block.site == new_block->site)
      continue;
    WantedBlock*& own = newest[block.site];
    if (own == nullptr || block.made_at > own->made_at) own = &block;
  }
  for (const auto& [site, block] : newest) block->is_unfinished = true;
}

std::vector<WantedBlock> choose_blocks(const std::vector<LiveBlock>& blocks, const LookRequest& request) {
  std::vector<WantedBlock> wanted;
  std::set<std::uint32_t> with_old_blocks;
  for (const LiveBlock& block : blocks) {
    if (block.site == kNoSite || block.bytes == 0 || !request.is_wanted(block)) continue;
    wanted.push_back({block});
    if (block.made_at <= request.made_by) with_old_blocks.insert(block.site);
  }
  std::erase_if(wanted, [&](const WantedBlock& one) {
    return one.made_at > request.made_by && with_old_blocks.contains(one.site);
  });
  for (WantedBlock& one : wanted) one.is_young = one.made_at > request.young_after;
  mark_unfinished(wanted, block_around(blocks, request.new_block), request.is_of_a_moment);
  return wanted;
}

heap::WalkInput input_for(const std::vector<LiveBlock>& blocks, const std::vector<WantedBlock>& wanted,
                          const LookRequest& request) {
  heap::WalkInput input{
      .python = request.python, .ignores_borrowers = request.is_of_growth, .own_packages = request.own_packages};
  const auto overlap = [](const LiveBlock& one, const LiveBlock& next) {
    return one.space != kHostSpace && next.address - one.address < one.size;
  };
  const bool has_handles = std::ranges::adjacent_find(blocks, overlap) != blocks.end();
  for (const LiveBlock& block : wanted) {
    const bool is_on_device = block.space != kHostSpace;
    input.blocks.push_back({{block.address, block.size},
                            block.role != Role::other,
                            block.maker == Maker::python_pool,
                            is_on_device,
                            is_on_device && has_handles});
  }
  // A LibTorch that binds its own calls is never seen to save a tensor, and one in shared memory is not either.
  const bool sees_saving = std::ranges::any_of(blocks, [](const LiveBlock& one) { return one.times_saved != 0; });
  for (const LiveBlock& block : blocks) {
    if (block.maker == Maker::python_pool) input.pools.push_back({block.address, block.size});
    if (sees_saving && block.role == Role::tensors && block.python_stack != 0) input.never_saved.insert(block.address);
  }
  return input;
}

std::int64_t native_bytes_in(const SiteHoldings& site) {
  std::int64_t bytes = 0;
  for (const Holding& holding : site.holdings) {
    const bool has_no_variable =
        !holding.paths.empty() && !holding.paths[0].empty() && holding.paths[0][0].kind == StepKind::nameless;
    bytes += holding.kind == HoldingKind::native || (has_no_variable && holding.kind != HoldingKind::cycle)
                 ? holding.bytes
                 : 0;
  }
  return bytes;
}

class Look {
 public:
  Look(const heap::MemoryImage& image, const LookRequest& request, const LookControl& control)
      : image_(image),
        request_(request),
        control_(control),
        blocks_(read_live_blocks(image, request.block_tables)),
        wanted_(choose_blocks(blocks_, request)),
        is_held_(control.release != nullptr) {}

  LookResult run() {
    if (wanted_.empty() && !request_.wants_roles) return {};
    heap::HeapWalk& walk = walk_.emplace(image_, input_for(blocks_, wanted_, request_),
                                         [this](std::size_t objects) { return keep_going(objects); });
    walk.walk_from_variables();
    if (request_.is_of_a_moment) walk.walk_from_temporaries();
    objects_from_variables_ = walk.objects();
    if (leaves_much_unexplained()) {
      result_.unexplained = unexplained_by(walk, wanted_);
      if (!request_.is_of_a_moment) conclude();
      walk.walk_from_libraries();
      if (leaves_much_unexplained()) walk.walk_the_rest();
    }
    conclude();
    if (request_.wants_models) result_.models = models_in(walk, blocks_);
    if (walk.was_stopped()) result_.trouble = LookTrouble::no_memory;
    return std::move(result_);
  }

  /// Whether it has gone through all objects of a process that was running meanwhile.
  [[nodiscard]] bool may_have_missed_holders() const { return ran_meanwhile_ && walk_ && walk_->saw_all(); }

 private:
  bool keep_going(std::size_t objects) {
    if (objects > (request_.is_of_a_moment ? kMostHeldObjectsAtMoment : kMostHeldObjects)) release();
    return control_.keep_going(objects);
  }

  [[nodiscard]] bool leaves_much_unexplained() const {
    std::int64_t new_bytes = 0;
    for (const auto& [site, bytes] : unexplained_by(*walk_, wanted_)) {
      const auto before = request_.unexplained_before.find(site);
      new_bytes +=
          before == request_.unexplained_before.end() || bytes >= scaled(before->second, kGrowthBetweenFullWalks)
              ? bytes
              : 0;
    }
    return new_bytes != 0 && new_bytes >= request_.least_unexplained_bytes;
  }

  void conclude() {
    ran_meanwhile_ = !is_held_;
    if (ran_meanwhile_) mark_freed_blocks();
    walk_->finish();
    add_holdings(*walk_, wanted_, request_.least_variable_bytes, result_);
    release();
  }

  void mark_freed_blocks() {
    const std::vector<LiveBlock> now = read_live_blocks(image_, request_.block_tables);
    for (WantedBlock& block : wanted_) {
      const LiveBlock* same = block_around(now, block.address);
      block.is_gone = !now.empty() && (same == nullptr || same->made_at != block.made_at || same->site != block.site);
    }
  }

  void release() {
    if (!std::exchange(is_held_, false)) return;
    LookRelease message{objects_from_variables_.value_or(walk_->objects())};
    const heap::OptimizerTensors tensors =
        request_.wants_roles ? walk_->tensors_of_optimizers() : heap::OptimizerTensors();
    for (const auto& [all, role] : {std::pair(&tensors.trained, Role::parameters), {&tensors.state, Role::optimizer}}) {
      for (const heap::Extent data : *all) {
        if (const LiveBlock* block = block_around(blocks_, data.begin);
            block != nullptr && block->role > role && block->kind != BlockKind::block)
          message.roles.push_back({data.begin, data.size, role});
      }
    }
    control_.release(message);
  }

  const heap::MemoryImage& image_;
  const LookRequest& request_;
  const LookControl& control_;
  std::vector<LiveBlock> blocks_;
  std::vector<WantedBlock> wanted_;
  bool is_held_;
  bool ran_meanwhile_ = false;
  std::optional<heap::HeapWalk> walk_;
  std::optional<std::uint64_t> objects_from_variables_;
  LookResult result_;
};

/// A path that changed as it was read leaves its blocks to native code, so that claim must be made twice.
/// For a few bytes it is not made at all.
void confirm_native_holders(const heap::MemoryImage& image, LookRequest request, const heap::Pace& keep_going,
                            LookResult& first) {
  std::erase_if(first.unexplained, [&](const auto& entry) { return !first.sites.contains(entry.first); });
  SiteBytes doubted;
  for (const auto& [site, bytes] : first.unexplained) {
    if (2 * native_bytes_in(first.sites.at(site)) > first.sites.at(site).bytes) doubted[site] = bytes;
  }
  for (const auto& [site, bytes] : doubted) first.sites.erase(site);
  if (doubted.empty() || total_of(doubted) < request.least_unexplained_bytes) {
    // They have no answer yet, so a later look must be free to ask again.
    for (const auto& [site, bytes] : doubted) first.unexplained.erase(site);
    return;
  }
  request.is_wanted = [&, is_wanted = request.is_wanted](const LiveBlock& block) {
    return doubted.contains(block.site) && is_wanted(block);
  };
  request.least_unexplained_bytes = 0;
  request.unexplained_before.clear();
  request.least_variable_bytes = INT64_MAX;
  request.wants_roles = request.wants_models = false;
  LookResult second = Look(image, request, {nullptr, keep_going}).run();
  for (const auto& [site, bytes] : doubted) first.sites[site] = second.sites[site];
}

}  // namespace

LookResult look_at(const heap::MemoryImage& image, const LookRequest& request, const LookControl& control) {
  try {
    if (request.whole) return look_at_whole_heap(image, request, control.keep_going);
    std::optional<Look> look(std::in_place, image, request, control);
    LookResult result = look->run();
    const bool needs_confirming = look->may_have_missed_holders();
    look.reset();
    if (needs_confirming) confirm_native_holders(image, request, control.keep_going, result);
    return result;
  } catch (const heap::UnknownLayout& unknown) {
    return {.trouble = LookTrouble::unknown_layout, .detail = unknown.what()};
  } catch (const std::bad_alloc&) {
    return {.trouble = LookTrouble::no_memory};
  }
}

}  // namespace memprobe
