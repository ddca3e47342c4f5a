#pragma once

#include <optional>
#include <string>
#include <vector>

#include "in_process/worker/context.h"
#include "memprobe/request.h"

namespace memprobe {

/// One pass over a program with fresh inputs. They and all results live as long as this object.
class Execution {
 public:
  /// For a plain program, a `nudge` other than 0 changes the last bits of the inputs, and the random state.
  Execution(const Context& context, const Program& program, std::uint64_t seed, std::uint64_t nudge = 0);
  Execution(const Execution&) = delete;
  Execution& operator=(const Execution&) = delete;
  ~Execution();

  /// Makes the arguments of the next call. Those that the user left out are null.
  const std::vector<Handle>& prepare();
  /// Makes the call that was prepared, and on a GPU waits for it.
  std::optional<Thrown> invoke();
  /// After the last call, sends seeded gradients back from its outputs.
  std::optional<Thrown> backward();
  /// What the GPU met during a call. After that nothing can be read from it, and nothing is freed.
  [[nodiscard]] const std::optional<std::string>& device_error() const { return device_error_; }

  /// The pieces of one result of the last call.
  [[nodiscard]] std::vector<Piece> output(std::size_t index) const;
  /// The pieces of all that the last call returned or wrote, but for the outputs in `left_out`.
  [[nodiscard]] std::vector<Piece> results(const std::vector<OutputIndex>& left_out) const;
  /// After `backward`: the gradients of the inputs.
  [[nodiscard]] std::vector<Piece> gradients() const;
  /// Whether the backward pass has written to the gradients that it was given.
  [[nodiscard]] std::optional<BufferDamage> changed_output_gradient() const;
  /// One argument of the last prepared call, made again as it was before the call.
  [[nodiscard]] Handle remake_argument(std::size_t index) const;

  /// The time spent inside operators.
  [[nodiscard]] double call_seconds() const { return call_seconds_; }

 private:
  [[nodiscard]] Handle make(const Value& value, std::uint64_t seed, const std::string& name, bool filled) const;
  [[nodiscard]] Handle make_tensor(const TensorSpec& spec, std::uint64_t seed, const std::string& name,
                                   bool filled) const;
  [[nodiscard]] Handle make_output_gradients() const;
  /// Times `work`, which calls into LibTorch, and keeps the value that it gives in `into`.
  template <typename Work>
  std::optional<Thrown> watched(Handle& into, Work work);
  [[nodiscard]] Handle resolve(const Value& reference) const;

  const Context& context_;
  const LibTorch& torch_;
  const Program& program_;
  std::uint64_t seed_;
  std::uint64_t nudge_;
  std::vector<std::vector<Handle>> arguments_;
  std::vector<Handle> results_;
  std::vector<adapter::Value*> leaves_;  ///< the arguments that need gradients
  std::vector<std::string> leaf_names_;
  Handle differentiable_ = torch_.no_value();
  Handle output_gradients_ = torch_.no_value();
  Handle gradients_ = torch_.no_value();
  std::optional<std::string> device_error_;
  double call_seconds_ = 0;
};

}  // namespace memprobe
