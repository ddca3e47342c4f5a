// Makes tensors over LibTorch's allocators, and takes values apart into dense pieces.

#include <ATen/ops/_empty_affine_quantized.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_sparse_csr_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/accumulate.h>

#include <cstdlib>
#include <cstring>
#include <new>
#include <string>

#include "value.h"

namespace memprobe::adapter {
namespace {

// `allocate` is const up to LibTorch 2.2, and `copy_data` exists from 2.3. With both forms and no `override`, whichever
// the base class declares is overridden.
// NOLINTBEGIN(modernize-use-override,clang-diagnostic-overloaded-virtual)
class ForwardingAllocator final : public c10::Allocator {
 public:
  explicit ForwardingAllocator(void* (*allocate)(std::size_t)) : allocate_(allocate) {}

  c10::DataPtr allocate(std::size_t size_bytes) { return std::as_const(*this).allocate(size_bytes); }

  [[nodiscard]] c10::DataPtr allocate(std::size_t size_bytes) const {
    void* block = size_bytes == 0 ? nullptr : allocate_(size_bytes);  // LibTorch's own gives null for 0 bytes too
    if (block == nullptr && size_bytes != 0) throw std::bad_alloc();
    return {block, block, raw_deleter(), c10::Device(c10::DeviceType::CPU)};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const { return &std::free; }
  void copy_data(void* to, const void* from, std::size_t size_bytes) const { std::memcpy(to, from, size_bytes); }

 private:
  void* (*allocate_)(std::size_t);
};
// NOLINTEND(modernize-use-override,clang-diagnostic-overloaded-virtual)

/// Moves the storage that far into a block of one more element, as `torch.frombuffer` can.
void shift_storage(const at::Tensor& tensor, std::size_t shift_bytes) {
  const c10::Storage& storage = tensor.storage();
  auto* block = new at::Tensor(at::empty({static_cast<std::int64_t>(storage.nbytes() + tensor.itemsize())},
                                         at::device(tensor.device()).dtype(at::kByte)));
  const auto release = [](void* owner) { delete static_cast<at::Tensor*>(owner); };
  storage.set_data_ptr_noswap({static_cast<char*>(block->data_ptr()) + shift_bytes, block, release, tensor.device()});
}

struct Inspector {
  void (*visit)(void*, const Part&);
  void* context;

  void dense(const at::Tensor& tensor, const std::string& suffix) const {
    if (tensor.is_meta() || tensor._is_zerotensor()) return;
    const bool on_device = tensor.device().type() == options_for(0).device().type();
    if (!(tensor.is_cpu() || on_device) || tensor.is_nested() || !tensor.has_storage()) return opaque(suffix);
    const auto* storage = static_cast<const char*>(tensor.storage().data_ptr().get());
    const std::size_t storage_bytes = bytes_with_input_band(tensor.storage());
    const auto type = tensor.scalar_type();
    if (type == at::kQUInt4x2 || type == at::kQUInt2x4)
      return tensor.is_cpu() ? bytes(storage, storage_bytes, storage, suffix) : opaque(suffix);
    const auto element_bytes = static_cast<std::size_t>(tensor.element_size());
    const char* data = storage + static_cast<std::size_t>(tensor.storage_offset()) * element_bytes;
    visit(context, {suffix.c_str(), false, static_cast<int>(type), element_bytes, static_cast<int>(tensor.dim()),
                    tensor.sizes().data(), tensor.strides().data(), data, storage, storage_bytes, on_device,
                    tensor.is_conj(), tensor.is_neg(), tensor.storage().unsafeGetStorageImpl()});
  }

  void bytes(const void* data, std::size_t size_bytes, const void* storage, const std::string& suffix) const {
    const auto size = static_cast<std::int64_t>(size_bytes);
    const std::int64_t stride = 1;
    visit(context,
          {suffix.c_str(), false, static_cast<int>(at::kByte), 1, 1, &size, &stride, data, storage, size_bytes});
  }

  template <typename T>
  void number(const T& value, at::ScalarType type, const std::string& suffix) const {
    visit(context, {suffix.c_str(), false, static_cast<int>(type), sizeof value, 0, nullptr, nullptr, &value, nullptr,
                    sizeof value});
  }

  void opaque(const std::string& suffix) const {
    Part part{};
    part.suffix = suffix.c_str();
    part.opaque = true;
    visit(context, part);
  }

  void tensor(const at::Tensor& tensor, const std::string& suffix) const {
    if (!tensor.defined()) return;
    switch (tensor.layout()) {
      case at::kStrided: return dense(tensor, suffix);
      case at::kSparse:
        dense(tensor._indices(), suffix + ".indices");
        return dense(tensor._values(), suffix + ".values");
      case at::kSparseCsr:
      case at::kSparseBsr:
        dense(tensor.crow_indices(), suffix + ".crow_indices");
        dense(tensor.col_indices(), suffix + ".col_indices");
        return dense(tensor.values(), suffix + ".values");
      case at::kSparseCsc:
      case at::kSparseBsc:
        dense(tensor.ccol_indices(), suffix + ".ccol_indices");
        dense(tensor.row_indices(), suffix + ".row_indices");
        return dense(tensor.values(), suffix + ".values");
      default: return opaque(suffix);
    }
  }

  void value(const c10::IValue& held, const std::string& suffix) const {
    if (held.isTensor()) return tensor(held.toTensor(), suffix);
    if (held.isInt()) return number(held.toInt(), at::kLong, suffix);
    if (held.isBool()) return number(held.toBool(), at::kBool, suffix);
    if (held.isDouble()) return number(held.toDouble(), at::kDouble, suffix);
    if (held.isComplexDouble()) return number(held.toComplexDouble(), at::kComplexDouble, suffix);
    if (!held.isList() && !held.isTuple()) return;
    const c10::ArrayRef<c10::IValue> items =
        held.isList() ? held.toListRef() : held.toTupleRef().elements().asArrayRef();
    for (std::size_t i = 0; i < items.size(); ++i) value(items[i], suffix + "[" + std::to_string(i) + "]");
  }
};

}  // namespace

void use_allocator(void* (*allocate)(std::size_t)) {
  // LibTorch keeps the pointer for good, and frees tensors after static destructors have run.
  static auto* const allocator = new ForwardingAllocator(allocate);
  c10::SetCPUAllocator(allocator, UINT8_MAX);
}

Value* make_dense(const DenseTensor& tensor, void** storage) {
  return shielded([&] {
    TORCH_CHECK(tensor.dtype < static_cast<int>(at::ScalarType::Undefined), "this LibTorch does not have that dtype");
    const auto type = static_cast<at::ScalarType>(tensor.dtype);
    const auto elements = static_cast<std::int64_t>(tensor.storage_bytes / c10::elementSize(type));
    const at::TensorOptions options = options_for(tensor.device).dtype(type);
    const c10::IntArrayRef sizes(tensor.sizes, static_cast<std::size_t>(tensor.rank));
    // A tensor without gaps is born with its shape, as a user's is: a kernel that reads sizes[0] of a 0-d tensor sees
    // what an earlier shape left there.
    const c10::IntArrayRef first_shape = c10::multiply_integers(sizes) == elements ? sizes : c10::IntArrayRef(elements);
    const at::Tensor made = c10::isQIntType(type)
                                ? at::_empty_affine_quantized(first_shape, options, tensor.scale, tensor.zero_point)
                                : at::empty(first_shape, options);
    TORCH_CHECK_NOT_IMPLEMENTED(made.scalar_type() == type, "the back end gives ", made.scalar_type(), " for ", type);
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.shift_bytes == 0 || made.is_cpu() || !has_back_end(),
                                "a storage cannot start within a block of this device");
    // A back end may round the size up, and what it adds is never filled.
    if (has_back_end() && elements != 0) made.storage().set_nbytes(tensor.storage_bytes);
    if (has_back_end() && tensor.hidden_bytes != 0) hide_band(made.storage(), tensor.hidden_bytes, false);
    if (tensor.shift_bytes != 0) shift_storage(made, tensor.shift_bytes);
    made.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, c10::IntArrayRef(tensor.strides, sizes.size()));
    made.unsafeGetTensorImpl()->set_storage_offset(tensor.offset);
    *storage = made.storage().data_ptr().get();
    return wrap(made);
  });
}

Value* make_coo(const Value* indices, const Value* values, const std::int64_t* sizes, int rank, bool coalesced) {
  return shielded([&] {
    const at::Tensor& entries = values->held.toTensor();
    const at::Tensor made = at::_sparse_coo_tensor_unsafe(indices->held.toTensor(), entries,
                                                          c10::IntArrayRef(sizes, static_cast<std::size_t>(rank)),
                                                          entries.options().layout(at::kSparse));
    return wrap(made._coalesced_(coalesced));
  });
}

Value* make_csr(const Value* row_starts, const Value* columns, const Value* values, const std::int64_t* sizes) {
  return shielded([&] {
    const at::Tensor& entries = values->held.toTensor();
    return wrap(at::_sparse_csr_tensor_unsafe(row_starts->held.toTensor(), columns->held.toTensor(), entries,
                                              c10::IntArrayRef(sizes, 2), entries.options().layout(at::kSparseCsr)));
  });
}

bool inspect(const Value* value, void (*visit)(void*, const Part&), void* context) {
  return shielded([&] {
    Inspector{visit, context}.value(value->held, "");
    return true;
  });
}

}  // namespace memprobe::adapter
