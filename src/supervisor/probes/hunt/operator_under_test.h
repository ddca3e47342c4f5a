#pragma once

#include <optional>
#include <vector>

#include "supervisor/probes/op/op.h"

namespace memprobe {

/// An operator to hunt, and what is known of it beforehand.
struct OperatorUnderTest {
  ListedOperator listed;
  std::optional<Schema> functional;  ///< for an overload with `out=`, the one that returns the same
  std::vector<Program> given;
  std::vector<Program> given_functional;
};

/// One call of a hunt.
struct HuntCall {
  enum class Purpose {
    given,
    guess,    ///< a call that may become a base for others
    outputs,  ///< a call of the functional overload, to learn what `out=` must look like
    out,      ///< such a call again, through `out=`
    form,     ///< a base in other layouts, or with its backward pass
    variation,
  };

  std::vector<Call> calls;
  Purpose purpose = Purpose::guess;
  InputClass input_class = InputClass::arbitrary;  ///< `equivalent` holds only once the plain call has passed
  bool backward = false;
  bool compares = false;  ///< with the plain call, whatever its class
};

}  // namespace memprobe
