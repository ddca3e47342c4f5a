#include "supervisor/probes/pin/pin.h"

#include <fmt/format.h>

#include "common/base/numbers.h"
#include "common/tensor/batch_literal.h"
#include "common/tensor/tensor_data.h"

namespace memprobe {
namespace {

constexpr const char* kTorchFunction = "torch.utils.data._utils.pin_memory:pin_memory";
constexpr const char* kDefaultBatch = "namedtuple(f32:2x3,dict(ids=i64:4,name=str),list(f32:1,i64:2))";

std::uint64_t batch_bytes(const BatchNode& node) {
  std::uint64_t bytes = node.kind == "tensor" ? storage_bytes(node.tensor) : 0;
  for (const BatchNode& child : node.children) bytes = saturating_add(bytes, batch_bytes(child));
  return bytes;
}

void add_lock_cases(std::uint64_t size_bytes, const Settings& settings, std::vector<Case>& cases) {
  using enum PinMethod;
  const Words names{"mlock", "page_locked", "registered", "torch"};
  for (const PinMethod method : settings.gpu ? std::vector{page_locked, registered, torch} : std::vector{mlock}) {
    const std::string& name = names.at(static_cast<std::size_t>(method));
    cases.push_back(
        {.label = {.name = settings.gpu ? fmt::format("size={},method={}", format_size(size_bytes), name) : "",
                   .title = name + " " + describe_size(size_bytes),
                   .words = {"--size", format_size(size_bytes)},
                   .params = {{"size_bytes", size_bytes}, {"method", name}}},
         .work = LockRequest{size_bytes, method},
         .launch = {.memory_bytes = size_bytes},
         .rules = {.origin = method == torch ? Origin::extra : Origin::user}});
  }
}

}  // namespace

Case batch_case(const BatchNode& batch, const std::string& function) {
  const std::string literal = format_batch(batch);
  const std::string pin_function = function.empty() ? kTorchFunction : function;
  Case planned{.label = {.title = "batch " + literal,
                         .words = {"--batch", literal},
                         .params = {{"size_bytes", batch_bytes(batch)},
                                    {"method", "batch"},
                                    {"batch", literal},
                                    {"pin_fn", pin_function}}},
               .work = BatchRequest{batch, pin_function},
               .launch = {.memory_bytes = saturating_multiply(batch_bytes(batch), 3)}};
  if (!function.empty()) planned.label.words.insert(planned.label.words.end(), {"--pin-fn", function});
  return planned;
}

std::vector<Case> plan_pin(const PinOptions& options, const Catalog& /*catalog*/, const Settings& settings) {
  const bool bare = options.sizes.empty() && options.batches.empty() && options.function.empty();
  std::vector<Case> cases;
  if (bare) add_lock_cases(kMiB, settings, cases);
  for (const std::int64_t size : options.sizes) add_lock_cases(static_cast<std::uint64_t>(size), settings, cases);
  for (const BatchNode& batch : options.batches) cases.push_back(batch_case(batch, options.function));
  if (options.batches.empty() && (bare || !options.function.empty())) {
    cases.push_back(batch_case(parse_batch(kDefaultBatch), options.function));
    if (bare) cases.back().rules.origin = Origin::extra;
  }
  return cases;
}

}  // namespace memprobe
