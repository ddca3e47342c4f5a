#include "in_process/worker/operator/execution.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <future>
#include <set>

#include "common/base/files.h"
#include "common/base/numbers.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_data.h"
#include "in_process/worker/operator/piece_bytes.h"
#include "in_process/worker/operator/plain_inputs.h"
#include "in_process/worker/thread_limit.h"

namespace memprobe {
namespace {

/// Names the blocks allocated in its scope after an argument.
class ArgumentScope {
 public:
  ArgumentScope(const HeapApi* heap, const std::string& name) : heap_(heap) {
    static auto& names = *new std::set<std::string>();  // a leaked block may point at its name for good
    if (heap_ != nullptr) heap_->set_argument(names.insert(name).first->c_str());
  }
  ArgumentScope(const ArgumentScope&) = delete;
  ArgumentScope& operator=(const ArgumentScope&) = delete;
  ~ArgumentScope() {
    if (heap_ != nullptr) heap_->set_argument(nullptr);
  }

 private:
  const HeapApi* heap_;
};

/// The helpers are gone before the operator starts. Where no thread can be had, their shares are filled here.
void fill_on_every_core(const TensorSpec& spec, std::uint64_t seed, std::span<const std::byte> file,
                        std::byte* storage) {
  constexpr std::uint64_t kBytesPerShare = 16 * kMiB;
  const std::uint64_t worth_it = storage_bytes(spec) / kBytesPerShare;
  const int count = worth_it < 2 ? 1 : static_cast<int>(std::min<std::uint64_t>({worth_it, usable_cores(), 8}));
  const ThreadsAreOptional optional;
  std::vector<std::future<void>> helpers;
  for (int index = 1; index < count; ++index) {
    helpers.push_back(std::async(std::launch::async | std::launch::deferred, [&, index] {
      fill_dense(spec, seed, file, storage, {index, count});
    }));
  }
  fill_dense(spec, seed, file, storage, {0, count});
  for (auto& helper : helpers) helper.get();
}

}  // namespace

Execution::Execution(const Context& context, const Program& program, std::uint64_t seed, std::uint64_t nudge)
    : context_(context), torch_(*context.torch), program_(program), seed_(seed), nudge_(nudge) {
  torch_.seed(seed + nudge, context.device());
  std::srand(static_cast<unsigned>(seed + nudge));
}

/// LibTorch aborts when it frees a tensor of a broken context, and the process is about to be replaced anyway.
Execution::~Execution() {
  if (!device_error_) return;
  for (Handle* handle : {&differentiable_, &output_gradients_, &gradients_}) results_.push_back(std::move(*handle));
  arguments_.push_back(std::move(results_));
  for (auto& handles : arguments_) {
    for (Handle& handle : handles) [[maybe_unused]] const auto* abandoned = handle.release();
  }
}

const std::vector<Handle>& Execution::prepare() {
  const Call& call = program_.calls[arguments_.size()];
  arguments_.emplace_back();
  for (std::size_t i = 0; i < call.values.size(); ++i) {
    adapter::Value* argument = arguments_.back().emplace_back(remake_argument(i)).get();
    const Parameter& parameter = call.schema.arguments[i];
    const Words& left_out = program_.without_gradient;
    if (!program_.backward || !may_get_gradient(call, i) ||
        std::count(left_out.begin(), left_out.end(), parameter.name) != 0 || !torch_.api().require_gradients(argument))
      continue;
    leaves_.push_back(argument);
    leaf_names_.push_back(parameter.name);
  }
  return arguments_.back();
}

Handle Execution::remake_argument(std::size_t index) const {
  const std::size_t step = arguments_.size() - 1;
  const Call& call = program_.calls[step];
  const bool filled = context_.heap.api == nullptr || !context_.heap.api->in_run() || !is_pure_output(call, index);
  return make(call.values[index], seed_at(seed_at(seed_, step), index), call.schema.arguments[index].name, filled);
}

template <typename Work>
std::optional<Thrown> Execution::watched(Handle& into, Work work) {
  const auto started = std::chrono::steady_clock::now();
  auto outcome = work(context_.heap.api != nullptr ? context_.heap.api->operator_runs : +[](bool) {});
  if (context_.accelerator != nullptr) device_error_ = context_.accelerator->synchronize();
  call_seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  if (auto* thrown = std::get_if<Thrown>(&outcome)) {
    if (context_.accelerator != nullptr && is_device_error(*thrown))
      device_error_ =
          thrown->message.substr(0, thrown->message.find('\n')) + (device_error_ ? "; " + *device_error_ : "");
    return std::move(*thrown);
  }
  into = std::move(std::get<Handle>(outcome));
  return std::nullopt;
}

std::optional<Thrown> Execution::invoke() {
  const std::string& name = program_.calls[results_.size()].schema.name;
  Handle returned = torch_.no_value();
  auto thrown = watched(returned, [&](auto running) { return torch_.call(name, arguments_.back(), running); });
  if (!thrown) results_.push_back(std::move(returned));
  return thrown;
}

Handle Execution::make_output_gradients() const {
  const std::vector<Piece> outputs = torch_.pieces(differentiable_, "");
  std::vector<Handle> made;
  for (const Piece& output : outputs) {
    const std::string name = outputs.size() == 1 ? "grad_output" : "grad_output" + output.name;
    made.push_back(make_tensor({.dtype = output.view.dtype, .shape = output.view.sizes, .on_cpu = !output.on_gpu},
                               seed_at(seed_at(seed_, program_.calls.size()), made.size()), name, true));
  }
  return torch_.list_of(raw_values(made));
}

std::optional<Thrown> Execution::backward() {
  differentiable_ = torch_.own(torch_.api().differentiable(results_.back().get()));
  output_gradients_ = make_output_gradients();
  const Handle inputs = torch_.list_of(leaves_);
  return watched(gradients_,
                 [&](auto running) { return torch_.backward(differentiable_, output_gradients_, inputs, running); });
}

std::vector<Piece> Execution::gradients() const {
  std::vector<Piece> all;
  for (std::size_t i = 0; i < leaf_names_.size(); ++i) {
    for (Piece& piece : torch_.pieces(torch_.item(gradients_, i), leaf_names_[i] + ".grad"))
      all.push_back(std::move(piece));
  }
  return all;
}

std::optional<BufferDamage> Execution::changed_output_gradient() const {
  const Handle originals = make_output_gradients();
  const std::vector<Piece> before = fetched(context_, torch_.pieces(originals, "grad_output"));
  const std::vector<Piece> now = fetched(context_, torch_.pieces(output_gradients_, "grad_output"));
  for (std::size_t i = 0; i < std::min(before.size(), now.size()); ++i) {
    if (element_count(now[i].view.sizes) != 0 && storage_digest(before[i]) != storage_digest(now[i]))
      return locate_change(now[i], before[i]);
  }
  return std::nullopt;
}

std::vector<Piece> Execution::results(const std::vector<OutputIndex>& left_out) const {
  const std::size_t step = results_.size() - 1;
  const Schema& schema = program_.calls[step].schema;
  std::vector<Piece> all;
  const auto add = [&](std::size_t index, const std::vector<Piece>& pieces) {
    const auto is_this = [&](const OutputIndex& other) {
      return static_cast<std::size_t>(other.step) == step && static_cast<std::size_t>(other.output) == index;
    };
    if (std::none_of(left_out.begin(), left_out.end(), is_this)) all.insert(all.end(), pieces.begin(), pieces.end());
  };
  for (std::size_t i = 0; i < schema.returns.size(); ++i) add(i, output(i));
  const bool returns_what_it_writes = !schema.returns.empty() && schema.returns[0].written;
  for (std::size_t i = 0; i < schema.arguments.size() && !returns_what_it_writes; ++i) {
    if (schema.arguments[i].written) add(0, torch_.pieces(arguments_[step][i], schema.arguments[i].name));
  }
  return all;
}

std::vector<Piece> Execution::output(std::size_t index) const {
  const auto& returns = program_.calls[results_.size() - 1].schema.returns;
  std::string name = returns[index].name;
  if (name.empty()) name = returns.size() == 1 ? "output" : "output" + std::to_string(index);
  return torch_.pieces(torch_.item(results_.back(), index), name);
}

Handle Execution::make(const Value& value, std::uint64_t seed, const std::string& name, bool filled) const {
  const adapter::Api& api = torch_.api();
  switch (value.kind) {
    case Value::Kind::omitted: return torch_.no_value();
    case Value::Kind::none: return torch_.own(api.make_none());
    case Value::Kind::boolean: return torch_.own(api.make_bool(value.number.real != 0));
    case Value::Kind::integer: return torch_.own(api.make_int(value.number.exact.value_or(0)));
    case Value::Kind::real: return torch_.own(api.make_double(value.number.real));
    case Value::Kind::complex: return torch_.own(api.make_complex(value.number.real, value.number.imag));
    case Value::Kind::string: return torch_.own(api.make_string(value.text.c_str()));
    case Value::Kind::tensor: return make_tensor(value.tensor, seed, name, filled);
    case Value::Kind::reference: return resolve(value);
    case Value::Kind::list: break;
  }
  std::vector<Handle> items;
  for (const Value& item : value.items) {
    items.push_back(make(item, seed_at(seed, items.size()), name + "[" + std::to_string(items.size()) + "]", filled));
  }
  return torch_.list_of(raw_values(items));
}

Handle Execution::make_tensor(const TensorSpec& spec, std::uint64_t seed, const std::string& name, bool filled) const {
  const adapter::Api& api = torch_.api();
  const auto rank = static_cast<int>(spec.shape.size());
  if (is_sparse(spec.layout)) {
    const bool csr = spec.layout == Layout::csr;
    const auto suffixes = csr ? Words{".crow_indices", ".col_indices", ".values"} : Words{".indices", ".values"};
    std::vector<Handle> pieces;
    for (TensorSpec& piece : sparse_pieces(spec, seed)) {
      piece.on_cpu = spec.on_cpu;
      pieces.push_back(make_tensor(piece, seed, name + suffixes[pieces.size()], true));
    }
    const ArgumentScope scope(context_.heap.api, name);
    return torch_.own(csr ? api.make_csr(pieces[0].get(), pieces[1].get(), pieces[2].get(), spec.shape.data())
                          : api.make_coo(pieces[0].get(), pieces[1].get(), spec.shape.data(), rank, spec.coalesced));
  }
  const TensorSpec plain = program_.plain ? in_layout(spec, Layout::contiguous) : TensorSpec();
  const TensorSpec& placed = program_.plain ? plain : spec;
  const Geometry geometry = geometry_of(placed);
  const Mapping file = spec.fill == Fill::file ? map_file(spec.file.path) : Mapping();
  const ArgumentScope scope(context_.heap.api, name);
  const std::size_t band_bytes = storage_bytes(placed) == 0 || spec.on_cpu ? 0 : context_.band_bytes;
  const std::size_t total_bytes = storage_bytes(placed) + 2 * band_bytes;
  const auto offset = geometry.offset + static_cast<std::int64_t>(band_bytes / info(spec.dtype).bytes);
  const int device = spec.on_cpu ? adapter::kHost : context_.device();
  void* storage = nullptr;
  Handle tensor = torch_.own(
      api.make_dense({static_cast<int>(spec.dtype), rank, geometry.sizes.data(), geometry.strides.data(), offset,
                      total_bytes, spec.scale, spec.zero_point, device, geometry.shift_bytes, band_bytes},
                     &storage));
  const auto fill = [&](std::byte* first) {
    if (program_.plain) return fill_plain(spec, seed, file.bytes(), nudge_, first);
    context_.counts_threads ? fill_dense(spec, seed, file.bytes(), first)
                            : fill_on_every_core(spec, seed, file.bytes(), first);
  };
  if (device != adapter::kHost) {
    std::vector<std::byte> staged(total_bytes, kBandFill);
    if (filled || context_.back_end == nullptr) {
      fill(staged.data() + band_bytes);
    } else {
      std::fill_n(staged.data() + band_bytes, storage_bytes(placed), std::byte{context_.back_end->bands().fill});
    }
    context_.accelerator->copy_to_device(torch_.pieces(tensor, "").at(0).block(), staged);
  } else if (filled) {
    fill(static_cast<std::byte*>(storage));
  }
  return tensor;
}

Handle Execution::resolve(const Value& reference) const {
  const auto step = static_cast<std::size_t>(reference.step);
  const auto item = [&](const Handle& list, int index) { return torch_.item(list, static_cast<std::size_t>(index)); };
  const auto& returns = program_.calls[step].schema.returns;
  const bool into_list = reference.output >= 0 && returns.size() == 1 && returns[0].type.ends_with("[]");
  return into_list ? item(item(results_[step], 0), reference.output)
                   : item(results_[step], std::max(reference.output, 0));
}

}  // namespace memprobe
