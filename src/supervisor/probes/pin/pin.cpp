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
  const Words names{"mlock", "page_locked", "registered", "torch", "copies"};
  const auto of_device =
      settings.on_back_end() ? std::vector{torch, copies} : std::vector{page_locked, registered, torch};
  for (const PinMethod method : settings.gpu ? of_device : std::vector{mlock}) {
    const std::string& name = names.at(static_cast<std::size_t>(method));
    cases.push_back(
        {.label = {.name = settings.gpu ? fmt::format("size={},method={}", format_size(size_bytes), name) : "",
                   .title = name + " " + describe_size(size_bytes),
                   .words = {"--size", format_size(size_bytes)},
                   .params = {{"size_bytes", size_bytes}, {"method", name}}},
         .work = LockRequest{size_bytes, method},
         .launch = {.memory_bytes = size_bytes},
         .rules = {.origin = method == torch && !settings.on_back_end() ? Origin::extra : Origin::user}});
  }
}

Case case_for(BatchRequest request) {
  const std::string batch = request.source.empty() ? format_batch(request.batch) : request.source;
  Words words{"--batch", batch};
  if (!request.function.empty()) words.insert(words.end(), {"--pin-fn", request.function});
  if (request.function.empty()) request.function = kTorchFunction;
  const std::uint64_t bytes = batch_bytes(request.batch);
  Json params{{"size_bytes", bytes}, {"method", "batch"}, {"batch", batch}, {"pin_fn", request.function}};
  if (!request.source.empty()) params.erase("size_bytes");
  return {.label = {.title = "batch " + batch, .words = words, .params = params},
          .work = request,
          .launch = {.memory_bytes = saturating_multiply(bytes, 3)}};
}

}  // namespace

Case batch_case(const BatchNode& batch, const std::string& function) { return case_for({batch, function}); }

std::vector<Case> plan_pin(const PinOptions& options, const Catalog& /*catalog*/, const Settings& settings) {
  const bool names_batch = !options.batches.empty() || !options.sources.empty();
  const bool bare = options.sizes.empty() && !names_batch && options.function.empty();
  std::vector<Case> cases;
  if (bare) add_lock_cases(kMiB, settings, cases);
  for (const std::int64_t size : options.sizes) add_lock_cases(static_cast<std::uint64_t>(size), settings, cases);
  for (const BatchNode& batch : options.batches) cases.push_back(batch_case(batch, options.function));
  for (const std::string& source : options.sources) cases.push_back(case_for({{}, options.function, source}));
  if (!names_batch && (bare || !options.function.empty())) {
    cases.push_back(batch_case(parse_batch(kDefaultBatch), options.function));
    if (bare) cases.back().rules.origin = Origin::extra;
  }
  return cases;
}

}  // namespace memprobe
