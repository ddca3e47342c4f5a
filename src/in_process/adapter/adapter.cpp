// The adapter's table of functions, and the values that are not tensors.

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <new>
#include <string>

#include "value.h"

namespace memprobe::adapter {
namespace {

struct Failure {
  Status status = Status::ok;
  std::string message;
};

Failure& failure() {
  static auto& last = *new Failure();
  return last;
}

Status last_failure(const char** message) {
  *message = failure().message.c_str();
  return failure().status;
}

bool seed(std::uint64_t value, int device) {
  const auto seed_on = [&](int where) {
    return shielded([&] {
      at::Generator generator = at::globalContext().defaultGenerator(options_for(where).device());
      generator.set_current_seed(value);
      return true;
    });
  };
  // A back end need not have a generator. It is asked once, since each exception of LibTorch's takes a backtrace.
  static bool lacks_generator = false;
  if (device == kHost || !has_back_end()) return seed_on(kHost) && seed_on(device);
  lacks_generator = lacks_generator || !seed_on(device);
  return seed_on(kHost);
}

Value* make_list(Value* const* items, std::size_t count) {
  std::vector<c10::IValue> held;
  for (std::size_t i = 0; i < count; ++i) held.push_back(items[i]->held);
  return wrap_list(std::move(held));
}

Value* item(const Value* list, std::size_t index) {
  return shielded([&] {
    const auto items = list->held.toListRef();
    TORCH_CHECK(index < items.size(), "there is no output ", index, ": the call gave ", items.size());
    return wrap(items[index]);
  });
}

}  // namespace

Value* wrap(c10::IValue held) { return new Value{std::move(held)}; }

Value* wrap_list(std::vector<c10::IValue> items) {
  c10::impl::GenericList list(c10::AnyType::get());
  for (c10::IValue& held : items) list.push_back(std::move(held));
  return wrap(list);
}

void remember_failure() noexcept {
  try {
    throw;
  } catch (const c10::NotImplementedError& error) {
    failure() = {Status::not_implemented, error.what_without_backtrace()};
  } catch (const c10::Error& error) {
    const std::string message = error.what_without_backtrace();
    // Only some versions have an exception type for it.
    const bool no_memory = message.find("can't allocate memory") != std::string::npos ||
                           message.find("not enough memory") != std::string::npos ||
                           message.find("out of memory") != std::string::npos;
    failure() = {no_memory ? Status::out_of_memory : Status::threw, message};
  } catch (const std::bad_array_new_length& error) {
    failure() = {Status::threw, error.what()};
  } catch (const std::bad_alloc& error) {
    failure() = {Status::out_of_memory, error.what()};
  } catch (const std::exception& error) {
    failure() = {Status::threw, error.what()};
  } catch (...) {
    failure() = {Status::threw, "an exception that is not a std::exception"};
  }
}

extern "C" [[gnu::visibility("default")]] const Api memprobe_adapter_api{
    last_failure,
    [](int threads) { at::set_num_threads(threads); },
    seed,
    use_allocator,
    list_operators,
    find_operator,
    kernels_of,
    describe,
    [] { return wrap({}); },
    [](bool value) { return wrap(value); },
    [](std::int64_t value) { return wrap(value); },
    [](double value) { return wrap(value); },
    [](double real, double imag) { return wrap(c10::complex<double>(real, imag)); },
    [](const char* text) { return wrap(std::string(text)); },
    make_list,
    make_dense,
    make_coo,
    make_csr,
    item,
    [](Value* value) { delete value; },
    call,
    require_gradients,
    differentiable,
    backward,
    inspect,
    device_bytes,
    use_back_end,
    synchronize,
    [](const Transfer& transfer) { return shielded([&] { return copy_storage(transfer), true; }); },
    set_bands,
    read_bands,
    take_fallbacks,
};

}  // namespace memprobe::adapter
