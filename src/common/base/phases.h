#pragma once

// Which part of a job's work a Python stack is. Both the preloaded library and the supervisor go by this alone.

#include "common/base/python_files.h"
#include "memprobe/role.h"

namespace memprobe {

class PhaseFinder {
 public:
  /// Takes the frames from the innermost outward. The first that tells counts, as Lightning runs a whole step within
  /// the optimizer's. But a forward pass within a backward pass is a part of that.
  constexpr void add(std::string_view file, std::string_view function) {
    const Phase shown = shown_by(file, function);
    if (phase_ == Phase::other || (phase_ == Phase::forward && shown == Phase::backward)) phase_ = shown;
    ++depth_;
  }

  [[nodiscard]] constexpr Phase phase() const { return phase_; }

 private:
  /// A whole job may run below an `__init__` that lies further out.
  static constexpr int kMostCallsBelowConstructor = 3;

  [[nodiscard]] constexpr Phase shown_by(std::string_view file, std::string_view function) const {
    const auto is_one_of = [&](std::initializer_list<std::string_view> names) {
      return std::ranges::find(names, function) != names.end();
    };
    const auto is_in = [&](std::string_view part) { return file.find(part) != std::string_view::npos; };
    if (is_in("/torch/autograd/") && is_one_of({"_engine_run_backward", "backward", "grad"})) return Phase::backward;
    if (is_one_of({"_call_impl", "forward", "training_step", "compute_loss", "closure"})) return Phase::forward;
    if (is_in("/torch/optim/") || is_in("/torch/nn/utils/clip_grad.py")) return Phase::optimizer;
    const bool loads = is_one_of({"from_pretrained", "load_state_dict"}) || is_in("/torch/serialization.py") ||
                       package_of(file) == "safetensors" || file.starts_with("<frozen importlib") ||
                       (function == "_apply" && is_in("/torch/nn/")) ||
                       (function == "__init__" && depth_ <= kMostCallsBelowConstructor && !is_in("/torch/_"));
    return loads ? Phase::loading : Phase::other;
  }

  Phase phase_ = Phase::other;
  int depth_ = 0;
};

}  // namespace memprobe
