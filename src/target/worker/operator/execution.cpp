#include "target/worker/operator/execution.h"

#include <chrono>
#include <cstdlib>
#include <future>
#include <set>

#include "common/base/files.h"
#include "common/base/numbers.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_data.h"
#include "target/worker/operator/piece_bytes.h"
#include "target/worker/thread_limit.h"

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

Execution::Execution(const Context& context, const Program& program, std::uint64_t seed)
    : context_(context), torch_(*context.torch), program_(program), seed_(seed) {
  torch_.seed(seed, context.device());
  std::srand(static_cast<unsigned>(seed));
}

/// LibTorch aborts when it frees a tensor of a broken context, and the process is about to be replaced anyway.
Execution::~Execution() {
  if (!device_error_) return;
  arguments_.push_back(std::move(results_));
  for (auto& handles : arguments_) {
    for (Handle& handle : handles) [[maybe_unused]] const auto* abandoned = handle.release();
  }
}

const std::vector<Handle>& Execution::prepare() {
  const Call& call = program_.calls[arguments_.size()];
  arguments_.emplace_back();
  for (std::size_t i = 0; i < call.values.size(); ++i) arguments_.back().push_back(remake_argument(i));
  return arguments_.back();
}

Handle Execution::remake_argument(std::size_t index) const {
  const std::size_t step = arguments_.size() - 1;
  const Call& call = program_.calls[step];
  const bool filled = context_.heap.api == nullptr || !context_.heap.api->in_run() || !is_pure_output(call, index);
  return make(call.values[index], seed_at(seed_at(seed_, step), index), call.schema.arguments[index].name, filled);
}

std::optional<Thrown> Execution::invoke() {
  const auto started = std::chrono::steady_clock::now();
  auto outcome = torch_.call(
      program_.calls[results_.size()].schema.name, arguments_.back(),
      context_.heap.api != nullptr ? context_.heap.api->operator_runs : +[](bool) {});
  if (context_.gpu != nullptr) device_error_ = context_.gpu->synchronize();
  call_seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  if (auto* thrown = std::get_if<Thrown>(&outcome)) {
    if (context_.gpu != nullptr && is_device_error(*thrown))
      device_error_ = thrown->message.substr(0, thrown->message.find('\n'));
    return std::move(*thrown);
  }
  results_.push_back(std::move(std::get<Handle>(outcome)));
  return std::nullopt;
}

std::vector<Piece> Execution::output(std::size_t index) const {
  const auto& returns = program_.calls[results_.size() - 1].schema.returns;
  std::string name = returns[index].name;
  if (name.empty()) name = returns.size() == 1 ? "output" : "output" + std::to_string(index);
  return torch_.pieces(torch_.own(torch_.api().item(results_.back().get(), index)), name);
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
  return torch_.own(api.make_list(raw_values(items).data(), items.size()));
}

Handle Execution::make_tensor(const TensorSpec& spec, std::uint64_t seed, const std::string& name, bool filled) const {
  const adapter::Api& api = torch_.api();
  const auto rank = static_cast<int>(spec.shape.size());
  if (is_sparse(spec.layout)) {
    const bool csr = spec.layout == Layout::csr;
    const auto suffixes = csr ? Words{".crow_indices", ".col_indices", ".values"} : Words{".indices", ".values"};
    std::vector<Handle> pieces;
    for (const TensorSpec& piece : sparse_pieces(spec, seed)) {
      pieces.push_back(make_tensor(piece, seed, name + suffixes[pieces.size()], true));
    }
    const ArgumentScope scope(context_.heap.api, name);
    return torch_.own(csr ? api.make_csr(pieces[0].get(), pieces[1].get(), pieces[2].get(), spec.shape.data())
                          : api.make_coo(pieces[0].get(), pieces[1].get(), spec.shape.data(), rank, spec.coalesced));
  }
  const Geometry geometry = geometry_of(spec.shape, spec.layout);
  const Mapping file = spec.fill == Fill::file ? map_file(spec.path) : Mapping();
  const ArgumentScope scope(context_.heap.api, name);
  const std::size_t band_bytes = storage_bytes(spec) == 0 ? 0 : context_.band_bytes;
  const std::size_t total_bytes = storage_bytes(spec) + 2 * band_bytes;
  const auto offset = geometry.offset + static_cast<std::int64_t>(band_bytes / info(spec.dtype).bytes);
  void* storage = nullptr;
  Handle tensor =
      torch_.own(api.make_dense({static_cast<int>(spec.dtype), rank, geometry.sizes.data(), geometry.strides.data(),
                                 offset, total_bytes, spec.scale, spec.zero_point, context_.device()},
                                &storage));
  if (context_.gpu != nullptr) {
    std::vector<std::byte> staged(total_bytes, kBandFill);
    fill_dense(spec, seed, file.bytes(), staged.data() + band_bytes);
    context_.gpu->copy_to_device(reinterpret_cast<std::uintptr_t>(storage), staged);
  } else if (filled && !context_.counts_threads) {
    fill_on_every_core(spec, seed, file.bytes(), static_cast<std::byte*>(storage));
  } else if (filled) {
    fill_dense(spec, seed, file.bytes(), static_cast<std::byte*>(storage));
  }
  return tensor;
}

Handle Execution::resolve(const Value& reference) const {
  const auto step = static_cast<std::size_t>(reference.step);
  const auto item = [&](const Handle& list, int index) {
    return torch_.own(torch_.api().item(list.get(), static_cast<std::size_t>(index)));
  };
  const auto& returns = program_.calls[step].schema.returns;
  const bool into_list = reference.output >= 0 && returns.size() == 1 && returns[0].type.ends_with("[]");
  return into_list ? item(item(results_[step], 0), reference.output)
                   : item(results_[step], std::max(reference.output, 0));
}

}  // namespace memprobe
