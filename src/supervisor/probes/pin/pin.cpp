#include "supervisor/probes/pin/pin.h"

#include <fmt/format.h>

#include <system_error>

#include "common/base/numbers.h"
#include "common/tensor/batch_literal.h"
#include "common/tensor/tensor_data.h"

namespace memprobe {
namespace {

constexpr const char* kTorchFunction = "torch.utils.data._utils.pin_memory:pin_memory";
constexpr const char* kDefaultBatch = "namedtuple(f32:2x3,dict(ids=i64:4,name=str),list(f32:1,i64:2))";
constexpr std::size_t kMaxFindings = 20;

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
    cases.push_back({.probe = "pin",
                     .name = settings.gpu ? fmt::format("size={},method={}", format_size(size_bytes), name) : "",
                     .title = name + " " + describe_size(size_bytes),
                     .words = {"--size", format_size(size_bytes)},
                     .params = {{"size_bytes", size_bytes}, {"method", name}},
                     .work = LockRequest{size_bytes, method},
                     .origin = method == torch ? Origin::extra : Origin::user,
                     .memory_bytes = size_bytes});
  }
}

std::string why_not_locked(const LockEvidence& seen) {
  if (seen.limit_bytes && seen.rounded_bytes > *seen.limit_bytes) {
    return fmt::format(
        "{} is over the RLIMIT_MEMLOCK of {} ({} bytes); raise it with 'ulimit -l {}', memlock in "
        "/etc/security/limits.conf, "
        "LimitMEMLOCK= in a systemd unit, or docker's --ulimit memlock=",
        describe_size(seen.rounded_bytes), describe_size(*seen.limit_bytes), *seen.limit_bytes,
        seen.rounded_bytes / 1024);
  }
  if (seen.error_number != 0)
    return "mlock failed within RLIMIT_MEMLOCK: " + std::generic_category().message(seen.error_number);
  return fmt::format("mlock reported success for {}, but the kernel counts {} as locked and {} as resident",
                     describe_size(seen.rounded_bytes), describe_size(seen.locked_bytes),
                     describe_size(seen.resident_bytes));
}

/// Walks the batch before and after side by side.
class BatchJudge {
 public:
  explicit BatchJudge(Result& result) : result_(result) {}

  void compare(const BatchView& before, const BatchView& after, const std::string& path) {
    if (before.type == "tuple" && after.type == "list") {
      result_.notes.push_back(path + " was a tuple and came back as a list, as PyTorch does on purpose up to 2.6");
    } else if (before.kind != after.kind || (before.kind != "tensor" && before.type_id != after.type_id)) {
      const char* article = before.type == after.type ? "another class called " : "";
      return report(FindingKind::structure_changed, path,
                    fmt::format("was {} and came back as {}{}", before.type, article, after.type));
    }
    if (before.content != after.content) {
      return report(FindingKind::structure_changed, path,
                    fmt::format("was {} and came back as {}", before.content, after.content));
    }
    if (before.kind == "tensor") {
      ++tensors_;
      pinned_ += after.pinned ? 1 : 0;
      if (!after.pinned) report(FindingKind::not_pinned, path, "came back without being pinned");
    }
    if (keys_of(before) != keys_of(after)) {
      return report(FindingKind::structure_changed, path,
                    fmt::format("had {} and came back with {}", listing(before), listing(after)));
    }
    for (std::size_t i = 0; i < before.children.size(); ++i)
      compare(before.children[i], after.children[i], path + before.children[i].key);
  }

  [[nodiscard]] std::uint64_t tensors() const { return tensors_; }
  [[nodiscard]] std::uint64_t pinned() const { return pinned_; }

 private:
  static Words keys_of(const BatchView& node) {
    Words keys;
    for (const BatchView& child : node.children) keys.push_back(child.key);
    return keys;
  }

  static std::string listing(const BatchView& node) {
    if (node.children.empty() || node.children[0].key == "[0]") return counted(node.children.size(), "item");
    return "the fields " + abbreviate(join(keys_of(node), " "), 200);
  }

  void report(FindingKind kind, const std::string& path, const std::string& what) {
    if (reported_[kind]++ < kMaxFindings)
      result_.findings.push_back({.kind = kind, .message = path + " " + what, .buffer = Buffer{path}});
  }

  Result& result_;
  std::map<FindingKind, std::size_t> reported_;
  std::uint64_t tensors_ = 0;
  std::uint64_t pinned_ = 0;
};

}  // namespace

Case batch_case(const BatchNode& batch, const std::string& function) {
  const std::string literal = format_batch(batch);
  const std::string pin_function = function.empty() ? kTorchFunction : function;
  Case planned{
      .probe = "pin",
      .title = "batch " + literal,
      .words = {"--batch", literal},
      .params = {{"size_bytes", batch_bytes(batch)}, {"method", "batch"}, {"batch", literal}, {"pin_fn", pin_function}},
      .work = BatchRequest{batch, pin_function},
      .memory_bytes = saturating_multiply(batch_bytes(batch), 3)};
  if (!function.empty()) planned.words.insert(planned.words.end(), {"--pin-fn", function});
  return planned;
}

std::vector<Case> plan_pin(const PinOptions& options, const Settings& settings) {
  const bool bare = options.sizes.empty() && options.batches.empty() && options.function.empty();
  std::vector<Case> cases;
  if (bare) add_lock_cases(kMiB, settings, cases);
  for (const std::int64_t size : options.sizes) add_lock_cases(static_cast<std::uint64_t>(size), settings, cases);
  for (const BatchNode& batch : options.batches) cases.push_back(batch_case(batch, options.function));
  if (options.batches.empty() && (bare || !options.function.empty())) {
    cases.push_back(batch_case(parse_batch(kDefaultBatch), options.function));
    if (bare) cases.back().origin = Origin::extra;
  }
  return cases;
}

void judge_lock(const LockEvidence& seen, Result& result) {
  result.status = Status::pass;
  result.detectors = {"kernel-accounting"};
  result.metrics = {{"locked_bytes", seen.locked_bytes},
                    {"memlock_limit_bytes", seen.limit_bytes ? Json(*seen.limit_bytes) : Json()},
                    {"still_locked_bytes", seen.still_locked_bytes}};
  result.summary = fmt::format("{} locked and released, limit {}", describe_size(seen.locked_bytes),
                               seen.limit_bytes ? describe_size(*seen.limit_bytes) : "none");
  if (seen.error_number != 0 || seen.locked_bytes < seen.rounded_bytes || seen.resident_bytes < seen.rounded_bytes) {
    result.findings.push_back({.kind = FindingKind::not_pinned, .message = why_not_locked(seen)});
  }
  if (seen.still_locked_bytes != 0) {
    result.findings.push_back({.kind = FindingKind::leak,
                               .message = describe_size(seen.still_locked_bytes) + " stayed locked after munlock"});
  }
}

void judge_gpu_pin(const LockRequest& asked, const GpuPinEvidence& seen, Result& result) {
  result.status = Status::pass;
  result.detectors = {"pointer-attributes", "round-trip"};
  result.metrics = {{"locked_bytes", seen.pinned ? asked.size_bytes : 0}};
  result.summary = "page-locked, and a round trip kept its bytes";
  if (!seen.pinned) {
    result.findings.push_back(
        {.kind = FindingKind::not_pinned,
         .message = seen.refusal.empty() ? "the call succeeded, but the driver does not call the memory page-locked"
                                         : seen.refusal});
  }
  if (seen.first_wrong_byte) {
    result.findings.push_back(
        {.kind = FindingKind::wrong_result,
         .message = fmt::format("byte {} changed on its way to the device and back", *seen.first_wrong_byte)});
  }
  if (seen.still_pinned)
    result.findings.push_back(
        {.kind = FindingKind::leak, .message = "the driver still calls the memory page-locked after its release"});
}

void judge_batch(const BatchEvidence& seen, Result& result) {
  result.detectors = {"structure", seen.really_pinned ? "is-pinned" : "recorded-pin-calls"};
  if (seen.thrown) {
    result.status = Status::rejected;
    result.reason = *seen.thrown;
    return;
  }
  if (!seen.really_pinned)
    result.notes.emplace_back(
        "checked structure only: no GPU was used, so pin calls were recorded and no page was locked");
  result.status = Status::pass;
  BatchJudge judge(result);
  judge.compare(seen.before, seen.after, "batch");
  result.metrics = {{"tensors", judge.tensors()}, {"pinned_tensors", judge.pinned()}};
  result.summary = fmt::format("structure kept, {} of {} pinned", judge.pinned(), counted(judge.tensors(), "tensor"));
}

}  // namespace memprobe
