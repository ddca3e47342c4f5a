#pragma once

// Gives the bytes of a peak to the modules of a model.

#include <map>

#include "memprobe/peak.h"
#include "memprobe/peak_record.h"

namespace memprobe {

struct KnownModule {
  std::string name;     ///< as in `model.layers[3].mlp`
  std::string pattern;  ///< that, with `[*]` where it has like siblings
  std::string class_name;
  std::uint64_t layer = 0;             ///< the outermost module with like siblings that it is, or is a part of
  bool is_whole_model = false;         ///< all modules above it only wrap it
  bool has_checkpoint_switch = false;  ///< it, or one above it
  bool has_trained = false;            ///< some look found it in training mode, beside a graph
};

/// The parameters or the optimizer's state that a module has of a site's bytes.
struct ModuleShare {
  Role role = Role::parameters;
  std::uint64_t module = 0;
  std::int64_t bytes = 0;
};

/// What the looks at a process have found of its models. A module goes by the address of its object.
struct KnownModels {
  std::map<std::uint64_t, KnownModule> modules;
  std::map<std::uint32_t, std::vector<ModuleShare>> shares;  ///< by site
  std::uint32_t prefetch_factor = 0;

  /// What the later look has not met may have been there at the peak, and stays.
  void update(KnownModels later);
  /// Null unless it has been met.
  [[nodiscard]] const KnownModule* running_in(const LayerRecord& layer) const;
};

class ModuleAccount {
 public:
  ModuleAccount(const KnownModels& models, const std::vector<PeakSiteRecord>& parts, std::int64_t peak_bytes);

  /// The largest first.
  [[nodiscard]] std::vector<PeakModule> modules() const;
  /// The name that a part's bytes in that role go by; for several modules, the one that has them all. Empty for none.
  [[nodiscard]] std::string name_of(const PeakSiteRecord& part, Role role) const;

 private:
  struct Entry {
    KnownModule module;
    RoleBytes roles{};
    std::string shown_name;
  };

  [[nodiscard]] std::optional<KnownModule> maker_of(const PeakSiteRecord& part, Role role) const;
  [[nodiscard]] std::vector<std::pair<KnownModule, std::int64_t>> owners_of(const PeakSiteRecord& part,
                                                                            Role role) const;
  void fold(std::int64_t peak_bytes);

  const KnownModels& models_;
  std::map<std::string, Entry> by_name_;
};

/// The innermost module that has both, or nothing.
std::string common_module(std::string_view one, std::string_view other);

/// That of an autograd node, as `log_softmax` for `LogSoftmaxBackward0`. Empty outside a backward pass.
std::string operator_of(const LayerRecord& layer);

Phase phase_of(const Stack& python_stack);

}  // namespace memprobe
