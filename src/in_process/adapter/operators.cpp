// Finds, describes and calls operators through the boxed dispatcher.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <map>
#include <sstream>
#include <string>

#include "value.h"

namespace memprobe::adapter {

struct Operator {
  c10::OperatorHandle handle;
  std::string schema_text;
};

namespace {

/// Gives a value the exact type that the schema names. The dispatcher checks the element type of a list.
c10::IValue coerced(const c10::IValue& value, const c10::TypePtr& type) {
  if (value.isNone()) return value;
  if (const auto optional = type->cast<c10::OptionalType>()) return coerced(value, optional->getElementType());
  if (const auto list = type->cast<c10::ListType>(); list && value.isList()) {
    c10::impl::GenericList typed(list->getElementType());
    for (const c10::IValue& item : value.toListRef()) typed.push_back(coerced(item, list->getElementType()));
    return typed;
  }
  if (type->kind() == c10::TypeKind::DeviceObjType && value.isString()) return c10::Device(value.toStringRef());
  if (type->kind() == c10::TypeKind::StorageType && value.isTensor()) return value.toTensor().storage();
  if (type->kind() == c10::TypeKind::GeneratorType && value.isInt()) {
    return at::detail::createCPUGenerator(static_cast<std::uint64_t>(value.toInt()));
  }
  return value;
}

bool is_written(const c10::AliasInfo* alias) {
  if (alias == nullptr) return false;
  bool written = alias->isWrite();
  for (const c10::AliasInfo& contained : alias->containedTypes()) written = written || is_written(&contained);
  return written;
}

}  // namespace

void list_operators(void (*visit)(void*, const char*), void* context) {
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (c10::Dispatcher::singleton().findSchema(name)) visit(context, c10::toString(name).c_str());
  }
}

const Operator* find_operator(const char* name) {
  static auto& found = *new std::map<std::string, Operator, std::less<>>();
  return shielded([&]() -> const Operator* {
    if (const auto known = found.find(name); known != found.end()) return &known->second;
    const std::string full(name);
    const auto dot = full.find('.');
    const auto handle = c10::Dispatcher::singleton().findSchema(
        {full.substr(0, dot), dot == std::string::npos ? "" : full.substr(dot + 1)});
    TORCH_CHECK(handle.has_value(), "there is no operator ", full);
    std::ostringstream text;
    text << handle->schema();
    return &found.emplace(full, Operator{*handle, text.str()}).first->second;
  });
}

const char* kernels_of(const char* name) {
  static auto& text = *new std::string();
  const Operator* op = find_operator(name);
  text = op == nullptr ? "" : shielded([&] { return op->handle.dumpState(); });
  return text.c_str();
}

const char* describe(const Operator* op, void (*visit)(void*, const Parameter&), void* context) {
  const auto tell = [&](const c10::Argument& argument, bool is_return) {
    visit(context,
          {argument.name().c_str(), argument.real_type()->str().c_str(), argument.N().value_or(0),
           argument.default_value().has_value(), is_written(argument.alias_info()), argument.kwarg_only(), is_return});
  };
  for (const c10::Argument& argument : op->handle.schema().arguments()) tell(argument, false);
  for (const c10::Argument& argument : op->handle.schema().returns()) tell(argument, true);
  return op->schema_text.c_str();
}

Value* call(const Operator* op, Value* const* arguments, void (*running)(bool)) {
  return shielded([&] {
    torch::jit::Stack stack;
    for (const c10::Argument& argument : op->handle.schema().arguments()) {
      const Value* given = arguments[stack.size()];
      stack.push_back(coerced(given != nullptr ? given->held : argument.default_value().value(), argument.type()));
    }
    {
      const Running scope(running);
      op->handle.callBoxed(&stack);
    }
    return wrap_list(std::move(stack));
  });
}

}  // namespace memprobe::adapter
