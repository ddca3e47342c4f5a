#include "in_process/worker/libtorch.h"

#include <algorithm>
#include <array>

#include "common/base/errors.h"
#include "common/base/text.h"

namespace memprobe {

bool is_device_error(const Thrown& thrown) {
  const auto says = [&](const char* words) { return thrown.message.find(words) != std::string::npos; };
  const std::array failures{"_STATUS_EXECUTION_FAILED", "_STATUS_INTERNAL_ERROR", "_STATUS_MAPPING_ERROR",
                            "kernel launch failure when", "internal error when"};
  if (thrown.out_of_memory) return false;
  return std::ranges::any_of(failures, says) ||
         ((says("CUDA error") || says("CUDA driver error")) && !says(" when calling "));
}

Thrown LibTorch::last_failure() const {
  const char* message = nullptr;
  const adapter::Status status = api_.last_failure(&message);
  // A missing kernel's message goes on for pages about every backend.
  const std::string_view text(message);
  return {abbreviate(trim(text.substr(0, text.find(" This could be because the operator"))), 2000),
          status == adapter::Status::out_of_memory, status == adapter::Status::not_implemented};
}

void LibTorch::fail() const {
  const Thrown failure = last_failure();
  if (failure.out_of_memory)
    throw CannotCheck(Obstacle::over_budget,
                      "there is not enough memory for the inputs (" + failure.message + "); see --max-memory");
  throw CannotCheck(is_device_error(failure) ? Obstacle::failed : Obstacle::cannot_call,
                    "LibTorch could not make or read a value: " + failure.message);
}

Handle LibTorch::own(adapter::Value* value) const {
  if (value == nullptr) fail();
  return {value, api_.release};
}

Words LibTorch::operator_names() const {
  Words names;
  api_.list_operators([](void* found, const char* name) { static_cast<Words*>(found)->emplace_back(name); }, &names);
  return names;
}

Description LibTorch::describe(const std::string& name) const {
  Description description;
  const adapter::Operator* op = api_.find_operator(name.c_str());
  if (op == nullptr) return {.known_names = operator_names()};
  Schema& schema = description.schema.emplace();
  schema.name = name;
  const auto add = [](void* context, const adapter::Parameter& found) {
    auto& target = *static_cast<Schema*>(context);
    (found.is_return ? target.returns : target.arguments)
        .push_back({found.name, found.type, found.fixed_length, found.has_default, found.written, found.keyword_only});
  };
  schema.text = api_.describe(op, add, &schema);
  return description;
}

Words LibTorch::backends_of(const std::string& name) const {
  Words backends;
  bool has_autograd = false;
  for (const std::string& line : split(api_.kernels_of(name.c_str()), '\n')) {
    const std::string key = replaced(line.substr(0, line.find(':')), "[alias]", "");
    has_autograd = has_autograd || key == "Autograd" || key == "AutogradCPU";
    if (!key.starts_with("Auto") &&
        matches_any("*CPU *CUDA *HIP *XPU *MPS *MTIA *HPU *XLA *Meta *PrivateUse? Composite*[a-z]", key))
      backends.push_back(key);
    if (key == "catchall") backends.emplace_back("CompositeImplicitAutograd");
  }
  // An extension may do all its work in an autograd function.
  if (backends.empty() && has_autograd && !name.starts_with("aten::")) backends.emplace_back("Autograd");
  return backends;
}

std::pair<Handle, void*> LibTorch::allocate(std::size_t size_bytes, int device) const {
  const auto size = static_cast<std::int64_t>(size_bytes);
  const std::int64_t stride = 1;
  void* storage = nullptr;
  Handle tensor =
      own(api_.make_dense({static_cast<int>(Dtype::u8), 1, &size, &stride, 0, size_bytes, 0, 0, device}, &storage));
  return {std::move(tensor), storage};
}

void LibTorch::seed(std::uint64_t seed, int device) const {
  if (!api_.seed(seed, device)) fail();
}

adapter::DeviceBytes LibTorch::device_bytes(int device, adapter::ByteSource source) const {
  adapter::DeviceBytes bytes{};
  if (!api_.device_bytes(device, source, &bytes)) fail();
  return bytes;
}

std::variant<Handle, Thrown> LibTorch::call(const std::string& name, const std::vector<Handle>& arguments,
                                            void (*running)(bool)) const {
  const adapter::Operator* op = api_.find_operator(name.c_str());
  if (op == nullptr) fail();
  adapter::Value* results = api_.call(op, raw_values(arguments).data(), running);
  if (results == nullptr) return last_failure();
  return own(results);
}

std::variant<Handle, Thrown> LibTorch::backward(const Handle& outputs, const Handle& output_gradients,
                                                const Handle& inputs, void (*running)(bool)) const {
  adapter::Value* gradients = api_.backward(outputs.get(), output_gradients.get(), inputs.get(), running);
  if (gradients == nullptr) return last_failure();
  return own(gradients);
}

Handle LibTorch::list_of(const std::vector<adapter::Value*>& items) const {
  return own(api_.make_list(items.data(), items.size()));
}

Handle LibTorch::item(const Handle& list, std::size_t index) const { return own(api_.item(list.get(), index)); }

std::vector<Piece> LibTorch::pieces(const Handle& value, const std::string& name) const {
  std::vector<Piece> found;
  const auto add = [](void* context, const adapter::Part& part) {
    const auto* data = static_cast<const std::byte*>(part.data);
    Piece piece{part.suffix,
                part.opaque,
                {static_cast<Dtype>(part.dtype),
                 data,
                 {part.sizes, part.sizes + part.rank},
                 {part.strides, part.strides + part.rank}},
                part.element_bytes,
                static_cast<const std::byte*>(part.storage),
                part.storage_bytes};
    if (part.storage == nullptr && part.rank == 0 && data != nullptr) {
      piece.copy = std::make_shared<std::vector<std::byte>>(data, data + part.element_bytes);
      piece.view.data = piece.storage = piece.copy->data();
    }
    piece.conjugated = part.conjugated;
    piece.negated = part.negated;
    piece.on_gpu = part.on_gpu;
    piece.device_storage = part.device_storage;
    if (part.on_gpu) piece.gpu_address = reinterpret_cast<std::uintptr_t>(part.storage);
    static_cast<std::vector<Piece>*>(context)->push_back(std::move(piece));
  };
  if (value && !api_.inspect(value.get(), add, &found)) fail();
  for (Piece& piece : found) piece.name.insert(0, name);
  return found;
}

std::vector<adapter::Value*> raw_values(const std::vector<Handle>& handles) {
  std::vector<adapter::Value*> values;
  values.reserve(handles.size());
  for (const Handle& handle : handles) values.push_back(handle.get());
  return values;
}

}  // namespace memprobe
