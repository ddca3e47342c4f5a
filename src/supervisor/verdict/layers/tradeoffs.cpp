#include "supervisor/verdict/layers/tradeoffs.h"

#include <fmt/format.h>

#include <numeric>

#include "common/base/numbers.h"
#include "common/base/python_files.h"
#include "common/layouts/torch_layout.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

constexpr double kLeastTradeoffShare = 0.05;
constexpr std::size_t kLeastLikeLayers = 3;
/// Below this length, a square is more likely to be a picture or a weight.
constexpr std::int64_t kLeastAttentionLength = 32;
constexpr std::int64_t kLeastGatheredBatches = 8;
constexpr std::int64_t kLeastKeptBytes = 64 << 20;
constexpr double kLeastKeptShare = 0.1;

bool runs_in(const Stack& stack, std::string_view path_start, std::string_view function_start = "") {
  return std::ranges::any_of(stack, [&](const Frame& frame) {
    return path_among_packages(frame.file).starts_with(path_start) && frame.function.starts_with(function_start);
  });
}

bool is_under_trainer(const Stack& stack) { return runs_in(stack, "transformers/trainer.py"); }

/// A site, with all its parts.
struct WholeSite {
  Stack stack;
  RoleBytes bytes{};  ///< at the peak
  TensorShape shape;
  std::int64_t most_blocks_of_a_module = 0;

  [[nodiscard]] std::int64_t largest_bytes() const {
    const auto sizes = std::span(shape.sizes).first(std::min<std::size_t>(shape.rank, shape.sizes.size()));
    return static_cast<std::int64_t>(std::accumulate(sizes.begin(), sizes.end(),
                                                     torch_layout::bytes_of_element(shape.scalar_type),
                                                     std::multiplies<std::uint64_t>()) &
                                     INT64_MAX / 4);
  }

  /// 0 unless its tensors are batches of squares.
  [[nodiscard]] std::int64_t square_length() const {
    if (shape.rank < 3 || shape.rank > shape.sizes.size()) return 0;
    const std::int64_t length = shape.sizes.at(shape.rank - 1);
    return length == shape.sizes.at(shape.rank - 2) && length >= kLeastAttentionLength ? length : 0;
  }
};

/// The activations at the peak of the layers of one class, or of all that a library's one switch would checkpoint.
struct LikeLayers {
  struct Layer {
    std::int64_t bytes = 0;
    std::map<std::uint32_t, std::int64_t> by_part;  ///< which are numbered in the order of the forward pass
  };

  std::map<std::uint64_t, Layer> layers;
  std::map<std::uint32_t, std::int64_t> by_site;
  std::set<std::string> patterns;
  std::int64_t bytes = 0;
  std::uint32_t last_part = 0;
  bool has_switch = false;
  bool has_trained = false;

  /// A checkpoint keeps each layer's input, which is the last tensor of any size that the one before has made.
  [[nodiscard]] std::int64_t bytes_of_inputs() const {
    constexpr double kLeastShareOfOutput = 0.002;
    std::int64_t inputs = 0;
    for (const auto& [address, layer] : layers) {
      const auto output = std::find_if(
          layer.by_part.rbegin(), layer.by_part.rend(),
          [least = scaled(layer.bytes, kLeastShareOfOutput)](const auto& part) { return part.second >= least; });
      inputs += output != layer.by_part.rend() ? output->second : 0;
    }
    return inputs;
  }
};

/// The share of each site's bytes that a change would free.
using SiteShares = std::map<std::uint32_t, double>;

std::int64_t bytes_at(const HighMoment& moment, const SiteShares& shares) {
  std::int64_t bytes = 0;
  for (const SiteLevel& level : moment.sites)
    bytes += shares.contains(level.site) ? scaled(level.bytes(), shares.at(level.site)) : 0;
  return bytes;
}

class TradeoffJudge {
 public:
  explicit TradeoffJudge(const TradeoffEvidence& evidence) : evidence_(evidence) {
    for (const PeakSiteRecord& part : evidence.parts) {
      const auto [entry, is_new] = sites_.try_emplace(part.site);
      WholeSite& site = entry->second;
      if (is_new) site.stack = evidence.moments.python_stack_of(evidence.moments.sites.at(part.site).python_stack);
      std::ranges::transform(site.bytes, part.bytes, site.bytes.begin(), std::plus());
      if (!site.shape.is_known || part.part == 0) site.shape = part.shape;
      if (part.part != 0)
        site.most_blocks_of_a_module = std::max(site.most_blocks_of_a_module, part.blocks.of(Role::tensors));
    }
  }

  /// Without its foreach form, an optimizer needs two temporaries of one parameter at a time.
  [[nodiscard]] Tradeoff foreach () const {
    SiteShares shares;
    std::int64_t largest = 0;
    bool is_of_trainer = false;
    for (const auto& [number, site] : sites_) {
      // On the host of a GPU, these lines make no tensors: the driver loads their kernels.
      const bool has_temporaries = site.bytes.of(Role::tensors) != 0 && site.bytes.of(Role::optimizer) == 0;
      if (!has_temporaries || !runs_in(site.stack, "torch/optim/", "_multi_tensor_")) continue;
      shares[number] = 1;
      largest = std::max(largest, site.largest_bytes());
      is_of_trainer = is_of_trainer || is_under_trainer(site.stack);
    }
    return {TradeoffKind::foreach, gain([&](const HighMoment& moment) {
              return std::max<std::int64_t>(bytes_at(moment, shares) - 2 * largest, 0);
            }),
            "a slower step of the optimizer",
            is_of_trainer ? "give the optimizer foreach=False, or TrainingArguments optim=\"adamw_torch_fused\""
                          : "give the optimizer foreach=False"};
  }

  [[nodiscard]] Tradeoff checkpointing() const {
    const LikeLayers like = largest_like_layers();
    const auto is_checkpointed = [](const auto& entry) {
      return runs_in(entry.second.stack, "torch/utils/checkpoint.py");
    };
    if (like.layers.size() < kLeastLikeLayers || std::ranges::any_of(sites_, is_checkpointed)) return {};
    const double freed_share = 1 - static_cast<double>(like.bytes_of_inputs()) / static_cast<double>(like.bytes);
    SiteShares shares;
    for (const auto& [number, bytes] : like.by_site)
      shares[number] = freed_share * static_cast<double>(bytes) /
                       static_cast<double>(std::max(bytes, sites_.at(number).bytes.total()));
    // A backward pass has freed what follows the layers by the time that it runs one of them again.
    std::int64_t remade = 0;
    for (const auto& [address, layer] : like.layers) remade = std::max(remade, scaled(layer.bytes, freed_share));
    for (const PeakSiteRecord& part : evidence_.parts)
      remade -= part.part > like.last_part ? part.bytes.of(Role::activations) : 0;
    const Stack& stack =
        sites_.at(std::ranges::max_element(like.by_site, {}, [](const auto& one) { return one.second; })->first).stack;
    return {TradeoffKind::checkpointing, gain([&](const HighMoment& moment) {
              const bool is_backward =
                  phase_of(evidence_.moments.python_stack_of(moment.python_stack)) == Phase::backward;
              return bytes_at(moment, shares) - (is_backward ? std::max<std::int64_t>(remade, 0) : 0);
            }),
            "a second forward pass", how_to_checkpoint(stack, like)};
  }

  /// For the one function that has the most. One with several softmaxes is no plain attention.
  [[nodiscard]] Tradeoff attention() const {
    std::map<std::string, std::map<int, const WholeSite*>> softmaxes;  // by function and line
    for (const auto& [number, site] : sites_) {
      if (site.square_length() != 0 && is_line_with(site.stack, "softmax"))
        softmaxes[working_function(site.stack)][working_frame(site.stack)->line] = &site;
    }
    Tradeoff best;
    for (const auto& [function, lines] : softmaxes) {
      const Tradeoff own =
          lines.size() == 1 ? attention_beside(*lines.begin()->second, softmaxes.size() == 1) : Tradeoff();
      if (own.bytes > best.bytes) best = own;
    }
    return best;
  }

  [[nodiscard]] Tradeoff gathered() const {
    SiteShares shares;
    std::string holder;
    bool is_of_trainer = false;
    for (const auto& [number, site] : sites_) {
      const bool is_in_loop = runs_in(site.stack, "transformers/trainer.py", "evaluation_loop");
      const std::string kept_in = keeper_of_outputs(number, site);
      if (is_in_loop && runs_in(site.stack, "transformers/trainer_pt_utils.py") &&
          phase_of(site.stack) != Phase::forward) {
        shares[number] = 1;
      } else if (!kept_in.empty()) {
        shares[number] = 1 - 1 / static_cast<double>(site.most_blocks_of_a_module);
        holder = kept_in;
      }
      is_of_trainer = is_of_trainer || (is_in_loop && shares.contains(number));
    }
    const std::string variable = holder.substr(holder.find_last_of(" .") + 1);
    for (const auto& [number, site] : sites_) {
      const bool joins = is_line_with(site.stack, "cat") || is_line_with(site.stack, "stack");
      if (!variable.empty() && joins && is_line_with(site.stack, "(" + lowercase(variable))) shares[number] = 1;
    }
    return {
        TradeoffKind::gathered, gain([&](const HighMoment& moment) { return bytes_at(moment, shares); }),
        "the whole outputs",
        is_of_trainer
            ? "give Trainer a preprocess_logits_for_metrics that keeps only what compute_metrics needs, "
              "such as logits.argmax(-1)"
            : fmt::format("reduce each batch's outputs to what is needed later, as with argmax, before {} keeps them",
                          holder)};
  }

 private:
  /// After a change, the peak is the highest that any moment has left.
  [[nodiscard]] std::int64_t gain(const std::function<std::int64_t(const HighMoment&)>& freed_at) const {
    const PeakEvidence& all = evidence_.moments;
    std::int64_t highest = std::max(all.floor_bytes, all.peak.live_bytes - freed_at(all.peak));
    for (const HighMoment& moment : all.other_moments) {
      if (moment.live_bytes > highest) highest = std::max(highest, moment.live_bytes - freed_at(moment));
    }
    return all.peak.live_bytes - highest;
  }

  /// The squares of a backward pass are known to be its own only if it `is_the_only` one.
  [[nodiscard]] Tradeoff attention_beside(const WholeSite& softmax, bool is_the_only) const {
    SiteShares shares;
    for (const auto& [number, site] : sites_) {
      const bool is_beside = working_function(site.stack) == working_function(softmax.stack) ||
                             (is_the_only && phase_of(site.stack) == Phase::backward);
      if (!is_beside || site.square_length() == 0) continue;
      // With dropout, the CPU has no fused kernel and makes the same squares.
      if (!evidence_.is_on_gpu && is_line_with(site.stack, "drop")) return {};
      shares[number] = 1;
    }
    return {TradeoffKind::attention, gain([&](const HighMoment& moment) { return bytes_at(moment, shares); }),
            "the attention weights, and slightly other rounding", how_to_fuse_attention(softmax.stack)};
  }

  [[nodiscard]] LikeLayers largest_like_layers() const {
    std::map<std::string, LikeLayers> by_class;
    for (const PeakSiteRecord& part : evidence_.parts) {
      const KnownModule* module = evidence_.models.running_in(part.layer);
      const std::int64_t bytes = part.bytes.of(Role::activations);
      if (module == nullptr || module->layer == 0 || bytes <= 0) continue;
      const KnownModule& layer = evidence_.models.modules.at(module->layer);
      const bool has_switch =
          layer.has_checkpoint_switch || runs_in(sites_.at(part.site).stack, "transformers/modeling_layers.py");
      LikeLayers& like = by_class[has_switch ? "" : layer.class_name];
      like.has_switch = has_switch;
      like.has_trained = like.has_trained || layer.has_trained;
      like.layers[module->layer].bytes += bytes;
      like.layers[module->layer].by_part[part.part] =
          bytes / std::max<std::int64_t>(part.blocks.of(Role::activations), 1);
      like.by_site[part.site] += bytes;
      like.patterns.insert(layer.pattern);
      like.bytes += bytes;
      like.last_part = std::max(like.last_part, part.part);
    }
    const auto largest = std::ranges::max_element(by_class, {}, [](const auto& one) { return one.second.bytes; });
    return largest != by_class.end() ? largest->second : LikeLayers();
  }

  static std::string how_to_checkpoint(const Stack& stack, const LikeLayers& like) {
    if (like.has_switch && runs_in(stack, "transformers/models/")) {
      if (is_under_trainer(stack)) return "give TrainingArguments gradient_checkpointing=True";
      return std::string("call the model's gradient_checkpointing_enable()") +
             (like.has_trained ? "" : ", and its train(), as that does nothing in evaluation mode");
    }
    if (like.has_switch && runs_in(stack, "timm/models/")) return "call the timm model's set_grad_checkpointing()";
    return fmt::format("call each of {} through torch.utils.checkpoint.checkpoint, with use_reentrant=False",
                       first_few({like.patterns.begin(), like.patterns.end()}, 4));
  }

  static std::string how_to_fuse_attention(const Stack& stack) {
    if (runs_in(stack, "torch/nn/functional.py", "multi_head_attention_forward"))
      return "call MultiheadAttention with need_weights=False";
    if (runs_in(stack, "transformers/", "eager_attention_forward"))
      return "load the model with attn_implementation=\"sdpa\"";
    const Frame& frame = *working_frame(stack);
    return fmt::format("compute the attention at {} with torch.nn.functional.scaled_dot_product_attention",
                       line_of(frame, fs::path(frame.file).filename()));
  }

  /// The innermost that is more than torch's way to one operator, or the end.
  static Stack::const_iterator working_frame(const Stack& stack) {
    return std::ranges::find_if(stack, [](const Frame& one) {
      return package_of(one.file) != "torch" || one.function == "multi_head_attention_forward";
    });
  }

  static std::string working_function(const Stack& stack) {
    const auto frame = working_frame(stack);
    return frame != stack.end() ? frame->file + " " + frame->function : "";
  }

  static bool is_line_with(const Stack& stack, const std::string& word) {
    const auto frame = working_frame(stack);
    return frame != stack.end() && std::any_of(stack.begin(), frame + 1, [&](const Frame& one) {
             return lowercase(one.source).find(word) != std::string::npos;
           });
  }

  /// The container, outside the model, that has what one module has put out for many batches; else nothing.
  [[nodiscard]] std::string keeper_of_outputs(std::uint32_t number, const WholeSite& site) const {
    const SiteHoldings* known = evidence_.holdings.of(number, evidence_.moments.peak.pauses);
    if (site.most_blocks_of_a_module < kLeastGatheredBatches || known == nullptr) return "";
    const Holder holder = holder_of(known->holdings).value_or(Holder());
    const bool is_outside =
        !holder.container.starts_with("forward(") && (!holder.is_of_library_call || is_under_trainer(site.stack));
    return holder.kind == HoldingKind::plain && holder.entries > 1 && is_outside ? holder.container : "";
  }

  const TradeoffEvidence& evidence_;
  std::map<std::uint32_t, WholeSite> sites_;
};

}  // namespace

std::vector<Tradeoff> tradeoffs_in(const TradeoffEvidence& evidence) {
  const TradeoffJudge judge(evidence);
  std::vector all{judge.foreach (), judge.checkpointing(), judge.attention(), judge.gathered()};
  std::erase_if(all, [&](const Tradeoff& one) {
    return one.bytes <= scaled(evidence.moments.peak.live_bytes, kLeastTradeoffShare);
  });
  std::ranges::stable_sort(all, std::greater(), &Tradeoff::bytes);
  return all;
}

std::optional<Tradeoff> prefetch_tradeoff(const Result& result, std::uint32_t prefetch_factor) {
  const std::int64_t peak_bytes = result.metrics.value("peak_job_bytes", std::int64_t{0});
  const std::int64_t waiting_bytes = result.metrics.value("in_flight_bytes", std::int64_t{0});
  if (prefetch_factor < 2 || !result.peak) return std::nullopt;
  const double share = 1 - 1 / static_cast<double>(prefetch_factor);
  std::int64_t highest = peak_bytes - scaled(waiting_bytes, share);
  for (const JobPoint& point : result.curves.job)
    highest = std::max(highest, point.bytes - scaled(point.shared_bytes, share));
  if (peak_bytes - highest <= scaled(peak_bytes, kLeastTradeoffShare)) return std::nullopt;
  const bool is_of_trainer = std::ranges::any_of(result.peak->sites, is_under_trainer, &PeakSite::python_stack);
  return Tradeoff{TradeoffKind::prefetch, peak_bytes - highest, "waiting when a batch is slow to load",
                  fmt::format("give {}prefetch_factor=1, in place of {}",
                              is_of_trainer ? "TrainingArguments dataloader_" : "the DataLoader ", prefetch_factor),
                  "in the whole job"};
}

std::optional<Tradeoff> allocator_tradeoff(const Peak& peak) {
  const ResidentAccount& own = peak.account;
  const ResidentAccount& other = peak.resident_peak ? peak.resident_peak->account : own;
  const std::int64_t bytes = peak.gpu ? peak.reserved_bytes : std::max(own.resident_bytes, other.resident_bytes);
  const std::int64_t needed =
      peak.gpu ? peak.live_bytes
               : std::max(own.resident_bytes - own.allocator_bytes, other.resident_bytes - other.allocator_bytes);
  if (bytes - needed < std::max(kLeastKeptBytes, scaled(bytes, kLeastKeptShare))) return std::nullopt;
  if (peak.gpu && !peak.gpu->starts_with("cuda")) return std::nullopt;
  if (peak.gpu)
    return Tradeoff{TradeoffKind::allocator, bytes - needed, "slower first allocations",
                    "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", "reserved"};
  return Tradeoff{TradeoffKind::allocator, bytes - needed, "slower allocations",
                  "set MALLOC_MMAP_THRESHOLD_=65536, so that glibc's malloc gives freed memory back", "resident"};
}

}  // namespace memprobe
