#include "supervisor/probes/op/exemptions.h"

#include <algorithm>
#include <array>
#include <span>

#include "common/base/text.h"

namespace memprobe {
namespace {

struct Exemption {
  const char* operators;  ///< patterns for names in `aten::`, without the overload
  const char* what;       ///< patterns for output numbers or for argument names
};

constexpr std::array kUnsetOutputs{
    // They allocate and nothing more.
    Exemption{"empty empty_* new_empty* _empty_* _make_dep_token", "*"},
    // Storage that they add is unset.
    Exemption{"resize resize_ resize_as resize_as_ _resize_output* set set_ sparse_resize*", "*"},
    // They can show the gaps of a strided input.
    Exemption{"as_strided as_strided_ as_strided_copy _reshape_alias*", "*"},
    // Of `log_alpha`, only the part within each sequence's lengths is written.
    Exemption{"_ctc_loss", "1"},
    // Each is filled only in the modes whose backward pass reads it.
    Exemption{"_embedding_bag _embedding_bag_forward_only embedding_bag", "[123]"},
    // The workspace is oneDNN's private scratch.
    Exemption{"mkldnn_rnn_layer", "3"},
    // The output holds a C++ object, with padding.
    Exemption{"fbgemm_pack_*", "*"},
};

constexpr std::array kUnmarkedWrites{
    // Training updates them.
    Exemption{"*batch_norm* instance_norm", "running_mean running_var"},
    // It is oneDNN's private scratch.
    Exemption{"mkldnn_rnn_layer_backward", "workspace"},
    // Older schemas do not mark it.
    Exemption{"rrelu_with_noise*", "noise"},
    // It is an observer.
    Exemption{"fused_moving_avg_obs_fake_quant", "running_min running_max scale zero_point"},
};

/// Any of several equal elements may be the one.
constexpr std::array kOutputsThatFollowTies{
    Exemption{"topk sort kthvalue median nanmedian mode cummax cummin *max_pool?d *max_pool?d_with_indices", "1"},
    Exemption{"argsort", "0"},
};

constexpr std::array kOutputsLeftToTheDevice{
    // They are kept for that device's backward pass.
    Exemption{"*batch_norm* *attention* *ctc_loss log_sigmoid_forward *margin_loss_forward nll_loss*_forward", "[1-9]"},
};

struct Difference {
  const char* operators;
  const char* reason;
};

constexpr std::array kDifferences{
    Difference{"as_strided* _reshape_alias* slice_inverse set set_ resize resize_ resize_as resize_as_ _resize_output*",
               "it works on the storage, and not on the elements"},
    Difference{"*storage_offset *stride *is_contiguous is_set_to _debug_has_internal_overlap _has_same_storage_numel "
               "_fused_sdp_choice",
               "its result tells of the layout"},
    Difference{"_linalg_det _linalg_slogdet _linalg_solve_ex",
               "it factors the transpose of a contiguous matrix, and returns those factors"},
    Difference{"*index_put* put put_ scatter scatter_ index_copy* max_unpool*",
               "it does not promise which of several writes to one index is the last"},
    Difference{"rand* *dropout* bernoulli* normal* uniform* cauchy* exponential* geometric* log_normal* poisson "
               "binomial multinomial rrelu* _standard_gamma _sample_dirichlet",
               "it draws random numbers in the order of memory"},
};

constexpr std::array kDifferencesByDevice{
    Difference{"*svd* *eig* *qr geqrf *linalg_lu* _lu_with_info linalg_ldl* linalg_lstsq *unique*",
               "it has several right answers"},
    Difference{"is_pinned *pin_memory get_device data_ptr _nnz _to_cpu _shape_as_tensor",
               "its result tells of the device"},
};

/// Empty for an operator of another namespace.
std::string aten_name(const Call& call) {
  const std::string& name = call.schema.name;
  return name.starts_with("aten::") ? name.substr(6, name.find('.') - 6) : "";
}

template <typename Table>
bool is_listed(const Table& table, const Call& call, const std::string& what) {
  const std::string base = aten_name(call);
  return std::any_of(table.begin(), table.end(), [&](const Exemption& row) {
    return matches_any(row.operators, base) && matches_any(row.what, what);
  });
}

std::string reason_in(std::span<const Difference> table, const std::vector<Call>& calls) {
  for (const Call& call : calls) {
    for (const Difference& row : table) {
      if (matches_any(row.operators, aten_name(call))) return row.reason;
    }
  }
  return "";
}

bool has_flag(const Call& call, const std::string& name, bool value) {
  const auto& parameters = call.schema.arguments;
  const auto found = std::ranges::find(parameters, name, &Parameter::name);
  if (found == parameters.end()) return false;
  const Value& given = call.values.at(static_cast<std::size_t>(found - parameters.begin()));
  return given.kind == Value::Kind::boolean && (given.number.real != 0) == value;
}

bool is_unsorted_topk(const Call& call) { return aten_name(call) == "topk" && has_flag(call, "sorted", false); }

std::vector<OutputIndex> outputs_in(std::span<const Exemption> table, const std::vector<Call>& calls) {
  std::vector<OutputIndex> outputs;
  for (std::size_t step = 0; step < calls.size(); ++step) {
    for (std::size_t output = 0; output < calls[step].schema.returns.size(); ++output) {
      if (is_listed(table, calls[step], std::to_string(output)))
        outputs.push_back({static_cast<int>(step), static_cast<int>(output)});
    }
  }
  return outputs;
}

}  // namespace

std::vector<OutputIndex> outputs_unset_by_design(const std::vector<Call>& calls) {
  return outputs_in(kUnsetOutputs, calls);
}

std::vector<OutputIndex> outputs_left_to_the_device(const std::vector<Call>& calls) {
  return outputs_in(kOutputsLeftToTheDevice, calls);
}

std::vector<OutputIndex> outputs_that_follow_ties(const std::vector<Call>& calls) {
  std::vector<OutputIndex> outputs = outputs_in(kOutputsThatFollowTies, calls);
  std::erase_if(outputs,
                [&](OutputIndex one) { return has_flag(calls[static_cast<std::size_t>(one.step)], "stable", true); });
  return outputs;
}

std::string reason_to_differ(const std::vector<Call>& calls) { return reason_in(kDifferences, calls); }

std::string reason_to_differ_by_device(const std::vector<Call>& calls) {
  if (std::ranges::any_of(calls, is_unsorted_topk)) return "it may give its elements in any order";
  const std::string reason = reason_to_differ(calls);
  return reason.empty() ? reason_in(kDifferencesByDevice, calls) : reason;
}

bool is_written_by_design(const std::vector<Call>& calls, const std::string& argument) {
  return std::any_of(calls.begin(), calls.end(),
                     [&](const Call& call) { return is_listed(kUnmarkedWrites, call, argument); });
}

}  // namespace memprobe
