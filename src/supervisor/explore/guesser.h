#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/base/random.h"
#include "common/base/text.h"
#include "memprobe/call.h"

namespace memprobe {

/// Makes up calls from a schema. A refusal that it has not met before means that a call got past one more check, so it
/// goes on from there.
class Guesser {
 public:
  /// `backends` tell whether the operator is for sparse or quantized tensors only.
  Guesser(Schema schema, const Words& backends, std::uint64_t seed, std::string device_type = "cpu");

  Call next();
  void refused(const Call& call, const std::string& message);

 private:
  struct Refusal {
    Call call;
    std::string message;
    int tries = 0;
  };

  Call from_schema();
  void move_a_tensor(std::vector<Call>& calls);

  Schema schema_;
  Random random_;
  std::string device_type_;
  std::vector<std::pair<Layout, Dtype>> special_kinds_;
  bool takes_dense_ = false;
  std::size_t guesses_ = 0;
  std::map<std::string, Refusal> refusals_;  ///< by their messages without the numbers
};

/// Calls like these that the operator is likely to accept too: with other sizes or dtypes, kept in step.
std::vector<Call> similar_calls(std::vector<Call> calls, Random& random);

}  // namespace memprobe
