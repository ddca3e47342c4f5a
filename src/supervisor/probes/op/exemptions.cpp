#include "supervisor/probes/op/exemptions.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "common/base/text.h"

namespace memprobe {
namespace {

struct Exemption {
  const char* operators;  ///< patterns for names in `aten::`, without the overload
  const char* what;       ///< patterns for output numbers or for argument names
};

// docs/op.md gives the reason for each row.
constexpr std::array kUnsetOutputs{
    Exemption{"empty empty_* new_empty* _empty_* _make_dep_token", "*"},
    Exemption{"resize resize_ resize_as resize_as_ _resize_output* set set_ sparse_resize*", "*"},
    Exemption{"as_strided as_strided_ as_strided_copy _reshape_alias*", "*"},
    Exemption{"_ctc_loss", "1"},
    Exemption{"_embedding_bag _embedding_bag_forward_only embedding_bag", "[123]"},
    Exemption{"mkldnn_rnn_layer", "3"},
};

constexpr std::array kUnmarkedWrites{
    Exemption{"*batch_norm* instance_norm", "running_mean running_var"},
    Exemption{"rrelu_with_noise*", "noise"},
    Exemption{"fused_moving_avg_obs_fake_quant", "running_min running_max scale zero_point"},
};

bool matches(const char* patterns, const std::string& text) {
  const Words each = split(patterns, ' ');
  return std::any_of(each.begin(), each.end(),
                     [&](const auto& pattern) { return fnmatch(pattern.c_str(), text.c_str(), 0) == 0; });
}

template <typename Table>
bool is_listed(const Table& table, const Call& call, const std::string& what) {
  const std::string& name = call.schema.name;
  if (!name.starts_with("aten::")) return false;
  const std::string base = name.substr(6, name.find('.') - 6);
  return std::any_of(table.begin(), table.end(),
                     [&](const Exemption& row) { return matches(row.operators, base) && matches(row.what, what); });
}

}  // namespace

std::vector<OutputIndex> outputs_unset_by_design(const std::vector<Call>& calls) {
  std::vector<OutputIndex> outputs;
  for (std::size_t step = 0; step < calls.size(); ++step) {
    for (std::size_t output = 0; output < calls[step].schema.returns.size(); ++output) {
      if (is_listed(kUnsetOutputs, calls[step], std::to_string(output)))
        outputs.push_back({static_cast<int>(step), static_cast<int>(output)});
    }
  }
  return outputs;
}

bool is_written_by_design(const std::vector<Call>& calls, const std::string& argument) {
  return std::any_of(calls.begin(), calls.end(),
                     [&](const Call& call) { return is_listed(kUnmarkedWrites, call, argument); });
}

}  // namespace memprobe
