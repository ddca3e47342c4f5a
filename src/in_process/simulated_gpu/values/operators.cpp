// The kernel in front of each operator. It stands at BackendSelect, which every call passes on every thread, just
// before its real kernel. So the real host code still runs, and allocates as it would on a card.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "values.h"

namespace memprobe::values {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
constexpr std::int64_t kLeastSkippedElements = 1 << 16;

bool is_among(const std::string& name, std::initializer_list<const char*> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

bool has_part(const std::string& name, std::initializer_list<const char*> parts) {
  return std::any_of(parts.begin(), parts.end(), [&](const char* part) { return name.find(part) != name.npos; });
}

template <typename Value>
class Setting {
 public:
  Setting(Value& place, Value value) : place_(place), before_(std::exchange(place, value)) {}
  Setting(const Setting&) = delete;
  ~Setting() { place_ = before_; }

 private:
  Value& place_;
  Value before_;
};

/// While it is set, operators go straight to their kernels.
thread_local bool passes_by = false;
/// Within another library's operator, a kernel of its own may have overwritten any tensor.
thread_local bool distrusts_all = false;

/// For the calls by which this library itself computes.
struct OwnWork {
  Setting<bool> passing{passes_by, true};
  c10::impl::ExcludeDispatchKeyGuard plain{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset |
                                           c10::python_ks.add(DispatchKey::PythonDispatcher)};
};

/// The CPU's own copy of an argument, if the operator writes to it, and else a view.
c10::IValue for_cpu(const c10::IValue& value, bool is_written) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    const at::Tensor there = tensor.is_cuda() ? on_host(tensor) : tensor;
    return is_written ? there.clone() : there;
  }
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (value.isGenerator()) return {};
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& entry : value.toListRef()) list.push_back(for_cpu(entry, is_written));
  return list;
}

bool gives_blank_masks(const at::Tensor& input) {
  if (input.scalar_type() == at::kBool) return content_of(input) == Content::blank;
  return input.is_floating_point() && !is_small(input);
}

void cover_new_operators();

class Front : public c10::OperatorKernel {
 public:
  explicit Front(const c10::FunctionSchema& schema)
      : full_name_(schema.name()), name_(full_name_.substr(full_name_.find("::") + 2)) {
    const bool is_own = full_name_.rfind("aten::", 0) == 0;
    is_foreign_ = !is_own;
    // The CPU's kernels for these take other forms of what a forward pass has saved, and do not check them.
    may_compute_ =
        (is_own || full_name_ == "torchvision::nms") && !has_part(name_, {"cudnn", "attention", "backward", "_fused_"});
    is_random_fill_ = is_among(name_, {"uniform_", "normal_"});
    const bool overwrites = is_random_fill_ || is_among(name_, {"copy_", "fill_", "zero_", "random_", "bernoulli_",
                                                                "exponential_", "_foreach_zero_", "_foreach_copy_"});
    sizes_by_values_ = name_ == "nonzero" || has_part(name_, {"unique"});
    gives_positions_ =
        is_among(name_, {"argmax", "argmin", "max", "min", "topk", "sort", "multinomial", "kthvalue", "median"});
    reduces_mask_ = is_among(name_, {"all", "any", "_is_all_true"});
    convolves_ = has_part(name_, {"convolution"});
    for (const c10::Argument& argument : schema.arguments()) {
      const bool is_written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
      uses_.push_back({is_written, !argument.is_out() && !(is_written && overwrites)});
      if (argument.name() == "dim") dim_position_ = uses_.size() - 1;
    }
    for (const c10::Argument& result : schema.returns()) is_new_result_.push_back(result.alias_info() == nullptr);
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    keys = keys & kBelow;
    // While `torch.compile` folds constants, this key stays in every set.
    const DispatchKey back_end = keys.remove(DispatchKey::PythonDispatcher).highestPriorityTypeId();
    if (!passes_by && back_end == DispatchKey::CPU && skips_on_host(*stack)) return;
    if (passes_by || back_end != DispatchKey::CUDA) return op.redispatchBoxed(keys, stack);
    cover_new_operators();
    if (convolves_) memprobe_note_fact(kHasConvolved);
    if (torch::autograd::get_current_graph_task_id() >= 0) memprobe_note_fact(kHasRunBackward);
    try {
      full_name_.rfind("c10d::", 0) == 0 ? communicate(op, keys, *stack) : run(op, keys, *stack);
    } catch (const c10::OutOfMemoryError&) {
      memprobe_note_fact(kWasRefused);
      throw;
    }
  }

 private:
  struct Use {
    bool is_written;
    bool is_read;
  };

  struct Call {
    bool is_small = true;
    bool is_guessed = false;
    bool is_blank = false;  ///< it reads many floats, or a mask over those
    Occasion occasion;
    std::vector<at::Tensor> targets;                  ///< what it writes to, and then what it returns
    std::optional<std::vector<at::Tensor>> computed;  ///< the same, of the CPU
    Stack results_of_cpu;
  };

  [[nodiscard]] c10::ArrayRef<c10::IValue> arguments_in(const Stack& stack) const {
    return torch::jit::last(stack, uses_.size());
  }

  /// A model that is bound for the GPU needs no first values, which would take minutes and all its size on the host.
  bool skips_on_host(Stack& stack) const {
    if (uses_.empty() || !uses_[0].is_written || is_new_result_.size() != 1 || is_foreign_) return false;
    const c10::ArrayRef<c10::IValue> arguments = arguments_in(stack);
    if (!arguments[0].isTensor()) return false;
    const at::Tensor& target = arguments[0].toTensor();
    if (!target.defined() || !target.is_floating_point() || target.numel() < kLeastSkippedElements) return false;
    bool skips = content_of(target) == Content::skipped || (is_random_fill_ && target.requires_grad());
    if (!skips && name_ == "copy_") {
      const at::Tensor& source = arguments[1].toTensor();
      const bool converts_mapped_weights =
          source.is_floating_point() && source.has_storage() && !source.storage().resizable() &&
          source.scalar_type() != target.scalar_type() && std::min(source.itemsize(), target.itemsize()) == 2;
      skips = converts_mapped_weights || content_of(source) == Content::skipped;
    }
    if (!skips) return false;
    note_content(target, Content::skipped);
    torch::jit::drop(stack, uses_.size() - 1);
    return true;
  }

  /// The simulated NCCL moves small values itself.
  void communicate(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) const {
    std::vector<at::Tensor> tensors;
    bool is_guessed = false;
    for (const c10::IValue& argument : arguments_in(stack)) {
      visit_tensors(argument, [&](const at::Tensor& tensor) {
        is_guessed = is_guessed || !is_small(tensor) || is_guess(content_of(tensor));
        if (is_small(tensor)) tensors.push_back(tensor);
      });
    }
    const Setting<bool> passing(passes_by, true);
    const Setting<ReadRule> rule(*memprobe_read_rule(), {ReadRule::copy, 0, full_name_.c_str()});
    op.redispatchBoxed(keys, &stack);
    for (const at::Tensor& tensor : tensors) note_content(tensor, is_guessed ? Content::guessed : Content::computed);
  }

  [[nodiscard]] Occasion occasion_of(c10::ArrayRef<c10::IValue> arguments) const {
    if (arguments.empty() || !arguments[0].isTensor() || !arguments[0].toTensor().defined()) return {name_};
    const at::Tensor& first = arguments[0].toTensor();
    Occasion occasion{name_, first.numel()};
    const bool has_dim = dim_position_ && arguments[*dim_position_].isInt() && first.dim() > 0;
    if (gives_positions_ && has_dim) occasion.choices = first.size(arguments[*dim_position_].toInt());
    if (gives_positions_ && !has_dim && name_ != "max" && name_ != "min")
      occasion.choices = name_ == "multinomial" ? first.size(-1) : first.numel();
    return occasion;
  }

  [[nodiscard]] Call look_at(c10::ArrayRef<c10::IValue> arguments) const {
    Call call{.is_guessed = distrusts_all, .occasion = occasion_of(arguments)};
    for (std::size_t i = 0; i < uses_.size(); ++i) {
      visit_tensors(arguments[i], [&](const at::Tensor& tensor) {
        call.is_small = call.is_small && is_small(tensor);
        call.is_blank |= uses_[i].is_read && gives_blank_masks(tensor);
        if (uses_[i].is_written) call.targets.push_back(tensor);
      });
    }
    call.is_guessed = call.is_guessed || !call.is_small;
    for (std::size_t i = 0; call.is_small && i < uses_.size(); ++i) {
      visit_tensors(uses_[i].is_read ? arguments[i] : c10::IValue(), [&](const at::Tensor& tensor) {
        if (!tensor.is_cuda() || tensor.numel() == 0) return;
        const Content content = content_of(tensor);
        if (content == Content::unwritten) write_guess(tensor, {});
        call.is_guessed = call.is_guessed || content != Content::computed;
      });
    }
    return call;
  }

  static void write_guess(const at::Tensor& tensor, const Occasion& occasion) {
    note_content(tensor, Content::guessed);
    const OwnWork own;
    try {
      guess(tensor, occasion);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the CPU lacks its type, so any bytes will do
    }
  }

  void compute(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, Call& call) const {
    const OwnWork own;
    std::vector<at::Tensor> computed;
    const auto add = [&](const at::Tensor& tensor) { computed.push_back(tensor); };
    try {
      Stack& stack = call.results_of_cpu;
      for (std::size_t i = 0; i < uses_.size(); ++i) {
        stack.push_back(for_cpu(arguments[i], uses_[i].is_written));
        if (uses_[i].is_written) visit_tensors(stack.back(), add);
      }
      op.callBoxed(&stack);
      for (std::size_t i = 0; i < is_new_result_.size(); ++i)
        visit_tensors(is_new_result_[i] ? stack[i] : c10::IValue(), add);
      call.computed = std::move(computed);
    } catch (const std::exception&) {  // the CPU has no such kernel, or a guess was no valid input
      call.is_guessed = true;
    }
  }

  /// What the real kernel's reads of device memory are to get.
  [[nodiscard]] ReadRule rule_for(c10::ArrayRef<c10::IValue> arguments, const Call& call) const {
    const ReadRule& outer = *memprobe_read_rule();
    const bool is_item = name_ == "_local_scalar_dense";
    if (is_item && outer.kind == ReadRule::count) return outer;
    const char* const name = has_part(outer.operator_name, {"conv"}) ? outer.operator_name : full_name_.c_str();
    if (is_item || name_ == "copy_") {
      const at::Tensor& source = arguments[is_item ? 0 : 1].toTensor();
      const bool is_read = source.is_cuda() && (is_item || !arguments[0].toTensor().is_cuda());
      const bool is_flag = source.scalar_type() == at::kBool && source.numel() == 1;
      const bool is_being_saved = source.scalar_type() == at::kByte && source.numel() > 1;  // as a storage's bytes
      if (is_read && call.is_guessed && !source.is_floating_point() && !source.is_complex() && !is_flag &&
          !is_being_saved)
        memprobe_note_event(SimulationEvent::guessed_size, "a whole number or a mask that the host reads");
      return {ReadRule::copy, 0, name};
    }
    if (!sizes_by_values_) return {call.computed ? ReadRule::copy : ReadRule::unknown, 0, name};
    if (call.is_guessed) memprobe_note_event(SimulationEvent::guessed_size, full_name_.c_str());
    const std::int64_t most = call.occasion.input_elements;
    if (call.computed && !call.computed->empty()) return {ReadRule::count, call.computed->front().size(0), name};
    return {ReadRule::count, guesses_high() ? most : std::min<std::int64_t>(most, 1), name};
  }

  void store(const Call& call, std::size_t position, bool is_new) const {
    const at::Tensor& target = call.targets[position];
    if (!target.is_cuda()) return;
    const at::Tensor* const value =
        call.computed && call.computed->size() == call.targets.size() ? &(*call.computed)[position] : nullptr;
    if (value != nullptr && is_small(*value)) {
      const OwnWork own;
      if (is_new && value->sizes() != target.sizes() && is_foreign_) target.resize_(value->sizes());
      try {
        if (value->sizes() == target.sizes()) {
          on_host(target).copy_(*value);
          return note_content(target, call.is_guessed ? Content::guessed : Content::computed);
        }
      } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): its elements overlap, so it is guessed
      }
    }
    if (is_small(target) && (is_new || call.occasion.choices > 0 || content_of(target) == Content::unwritten))
      return write_guess(target, call.occasion);
    if (content_of(target) == Content::computed) note_content(target, Content::guessed);
  }

  /// A program asks whether all of a mask is set, or any, to check that its floats are sound. They are taken to be.
  [[nodiscard]] bool checks_guesses(const Call& call) const {
    return name_ == "_is_all_true" ? call.is_guessed : reduces_mask_ && call.is_blank;
  }

  void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) const {
    const c10::ArrayRef<c10::IValue> arguments = arguments_in(stack);
    Call call = look_at(arguments);
    const bool takes_the_most = call.is_guessed && guesses_high() && (sizes_by_values_ || counts_elements(name_));
    if (call.is_small && may_compute_ && !takes_the_most && !checks_guesses(call) && name_ != "_local_scalar_dense")
      compute(op, arguments, call);
    {
      const Setting<ReadRule> rule(*memprobe_read_rule(), rule_for(arguments, call));
      const Setting<bool> distrust(distrusts_all,
                                   distrusts_all || (is_foreign_ && (!call.computed || call.is_guessed)));
      op.redispatchBoxed(keys, &stack);
    }
    const std::size_t written = call.targets.size();
    const std::size_t first = stack.size() - is_new_result_.size();
    for (std::size_t i = 0; i < is_new_result_.size(); ++i) {
      if (is_new_result_[i])
        visit_tensors(stack[first + i], [&](const at::Tensor& one) { call.targets.push_back(one); });
      if (call.computed && stack[first + i].isBool()) stack[first + i] = call.results_of_cpu[i];
    }
    for (std::size_t i = 0; i < call.targets.size(); ++i) {
      store(call, i, i >= written);
      const at::Tensor& target = call.targets[i];
      if (call.is_blank && !reduces_mask_ && target.is_cuda() && target.scalar_type() == at::kBool && is_small(target))
        note_content(target, Content::blank);
    }
  }

  std::string full_name_;
  std::string name_;
  std::vector<Use> uses_;
  std::vector<bool> is_new_result_;
  std::optional<std::size_t> dim_position_;
  bool is_foreign_;
  bool may_compute_;
  bool is_random_fill_;
  bool sizes_by_values_;
  bool gives_positions_;
  bool reduces_mask_;
  bool convolves_;
};

/// Views and changes of shape leave the values as they are.
bool needs_front(const c10::OperatorHandle& op) {
  if (!op.hasSchema() || op.hasKernelForDispatchKey(DispatchKey::BackendSelect)) return false;
  const std::string& name = op.schema().name();
  if (!op.hasKernelForDispatchKey(DispatchKey::CUDA) && !is_among(name, {"aten::copy_", "aten::_is_all_true"}))
    return false;
  const auto& results = op.schema().returns();
  const auto is_view = [](const c10::Argument& one) {
    return one.alias_info() != nullptr && !one.alias_info()->isWrite();
  };
  return std::none_of(results.begin(), results.end(), is_view) &&
         !is_among(name, {"aten::resize_", "aten::set_", "aten::record_stream", "aten::is_set_to", "aten::is_pinned"});
}

std::atomic<bool> has_new_operators = true;

/// The dispatcher is locked while it tells of an operator, so that is covered at the next call of any other.
class Listener : public c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle& /*op*/) override { has_new_operators = true; }
  void onOperatorDeregistered(const c10::OperatorHandle& /*op*/) override {}
};

void cover_new_operators() {
  if (!has_new_operators.load(std::memory_order_relaxed) || !has_new_operators.exchange(false)) return;
  static auto* const libraries = new std::map<std::string, torch::Library>;
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    if (!op || !needs_front(*op)) continue;
    const std::string space = name.name.substr(0, name.name.find("::"));
    torch::Library& library =
        libraries->try_emplace(space, torch::Library::IMPL, space, DispatchKey::BackendSelect, __FILE__, __LINE__)
            .first->second;
    library.impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Front>(op->schema())));
  }
}

}  // namespace
}  // namespace memprobe::values

extern "C" [[gnu::visibility("default")]] void memprobe_compute_values() {
  using namespace memprobe::values;
  [[maybe_unused]] static const auto* const listening = new c10::RegistrationHandleRAII(
      c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Listener>()));
  cover_new_operators();
  memprobe_note_fact(memprobe::kHasValues);
}
