#pragma once

#include <vector>

#include "in_process/worker/operator/execution.h"

namespace memprobe {

/// Looks at the arguments of one call before and after it: for changes that the schema does not allow, and on a GPU for
/// writes into their guard bands. It does nothing under `--sanitizer none` on the CPU.
class InputWatch {
 public:
  InputWatch(const Context& context, const Call& call, const std::vector<Handle>& arguments);

  void check(const Execution& execution, int chain_step, OperatorEvidence& evidence) const;

 private:
  struct Watched {
    Piece form;                           ///< with its bands; its bytes are gone
    std::optional<std::uint64_t> digest;  ///< none where the operator may write
  };

  [[nodiscard]] std::vector<Piece> read(const Handle& value, std::size_t argument) const;
  [[nodiscard]] std::size_t band_bytes(std::size_t argument) const;

  const Context& context_;
  const Call& call_;
  const std::vector<Handle>& arguments_;
  std::vector<std::vector<Watched>> watched_;  ///< by argument and piece
};

/// A written argument that shares bytes with an input, which only an earlier step's result can.
std::optional<Overlap> find_overlap(const Context& context, const Call& call, const std::vector<Handle>& arguments);

}  // namespace memprobe
