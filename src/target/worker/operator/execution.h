#pragma once

#include <optional>
#include <string>
#include <vector>

#include "memprobe/request.h"
#include "target/worker/context.h"

namespace memprobe {

/// One pass over a program with fresh inputs. They and all results live as long as this object.
class Execution {
 public:
  Execution(const Context& context, const Program& program, std::uint64_t seed);
  Execution(const Execution&) = delete;
  Execution& operator=(const Execution&) = delete;
  ~Execution();

  /// Makes the arguments of the next call. Those that the user left out are null.
  const std::vector<Handle>& prepare();
  /// Makes the call that was prepared, and on a GPU waits for it.
  std::optional<Thrown> invoke();
  /// What the GPU met during a call. After that nothing can be read from it, and nothing is freed.
  [[nodiscard]] const std::optional<std::string>& device_error() const { return device_error_; }

  /// The pieces of one result of the last call.
  [[nodiscard]] std::vector<Piece> output(std::size_t index) const;
  /// One argument of the last prepared call, made again as it was before the call.
  [[nodiscard]] Handle remake_argument(std::size_t index) const;

  /// The time spent inside operators.
  [[nodiscard]] double call_seconds() const { return call_seconds_; }

 private:
  [[nodiscard]] Handle make(const Value& value, std::uint64_t seed, const std::string& name, bool filled) const;
  [[nodiscard]] Handle make_tensor(const TensorSpec& spec, std::uint64_t seed, const std::string& name,
                                   bool filled) const;
  [[nodiscard]] Handle resolve(const Value& reference) const;

  const Context& context_;
  const LibTorch& torch_;
  const Program& program_;
  std::uint64_t seed_;
  std::vector<std::vector<Handle>> arguments_;
  std::vector<Handle> results_;
  std::optional<std::string> device_error_;
  double call_seconds_ = 0;
};

}  // namespace memprobe
