#pragma once

// Finds who holds blocks in the memory of another process. It only reads, so it runs none of the program's code, keeps
// nothing alive, and makes a forked process copy no page.

#include <optional>
#include <unordered_set>

#include "supervisor/heap/blocks.h"
#include "supervisor/heap/paths.h"
#include "supervisor/heap/torch/models.h"
#include "supervisor/heap/torch/optimizers.h"

namespace memprobe::heap {

/// A block, or for a pool one of the objects that are sampled in it.
struct HeldBlock {
  std::uint32_t block = 0;       ///< its position among those that were asked about
  std::uint64_t pool_bytes = 0;  ///< that such an object stands for
  std::uint64_t used_bytes = 0;
  std::uint32_t holder = kNoObject;  ///< the first walked object that has it
  std::uint32_t owner = kNoObject;   ///< the user's only variable that leads to it, where that is so
  /// Native without a holder. None if its holder is passing, or changed as it was read.
  std::optional<HoldingKind> kind = HoldingKind::native;
  bool has_other_variables = false;  ///< then `owner` is only one of them. That is for a walk that ignores borrowers
  std::uint32_t user = kNoObject;    ///< the tensor or array that covers the most of it
  bool was_written = false;          ///< in place, through one of its tensors
};

/// A variable that only its running code can read.
struct OwnVariable {
  std::string name;
  int offset = 0;  ///< of the running instruction
  CodePlace code;
  bool is_freed_quietly = false;

  bool operator==(const OwnVariable&) const = default;
};

struct WalkInput {
  PythonPlace python;
  std::vector<Block> blocks;                ///< in the order of their addresses
  std::vector<Extent> pools;                ///< all in which Python keeps objects
  std::unordered_set<Address> never_saved;  ///< the data of tensors that no graph has saved
  bool ignores_borrowers = false;           ///< as in WalkRules
  OwnPackages own_packages;
};

/// Its steps come in the order of their declaration, and each of the later ones may be left out. All may throw
/// UnknownLayout.
class HeapWalk {
 public:
  HeapWalk(const MemoryImage& image, WalkInput input, Pace pace);

  void walk_from_variables() { variables_.walk_from_programs(); }
  void walk_from_temporaries() { variables_.walk_from_temporaries(); }
  void walk_from_libraries() { variables_.walk_from_libraries(); }
  /// All other objects, so that garbage is found.
  void walk_the_rest();
  /// This must be the last step.
  void finish();

  /// One for each block in their order, and then the objects in pools. Before `finish`, the kinds may still change.
  [[nodiscard]] std::vector<HeldBlock> held_blocks() const;
  HolderPath path_to(std::uint32_t holder) { return paths_.path_to(holder); }
  /// The first large container on the path to it, or else its variable. Blocks that share that have one holder.
  std::uint32_t container_of(std::uint32_t holder);
  Elements elements_of(std::uint32_t user);
  std::vector<WalkedModule> modules() { return modules_in({python_, torch_}, graph_); }
  std::uint32_t prefetch_factor() { return prefetch_factor_in({python_, torch_}, graph_); }
  std::optional<OwnVariable> own_variable(std::uint32_t owner);
  OptimizerTensors tensors_of_optimizers() { return tensors_of_optimizers_in({python_, torch_}, graph_); }

  [[nodiscard]] std::size_t objects() const { return graph_.objects().size(); }
  [[nodiscard]] bool was_stopped() const { return graph_.was_stopped(); }
  /// Whether a block without a holder has none.
  [[nodiscard]] bool saw_all() const { return walked_the_rest_ && !was_stopped(); }

 private:
  std::vector<Extent> places_of_objects();
  [[nodiscard]] std::uint32_t variable_close_to(std::uint32_t holder) const;

  WalkInput input_;
  CachedMemory memory_;
  PythonObjects python_;
  TorchObjects torch_;
  BlockClaims claims_;
  ObjectGraph graph_;
  Variables variables_;
  PathFinder paths_;
  struct Container {
    std::uint32_t object = kNoObject;
    bool is_large = false;
  };
  std::unordered_map<std::uint32_t, Container> containers_;
  bool walked_the_rest_ = false;
};

}  // namespace memprobe::heap
