#include "runner/python_worker.h"

#include <sys/socket.h>

#include "core/dtype.h"
#include "core/errors.h"
#include "core/names.h"
#include "core/shape.h"
#include "os/channel.h"
#include "probes/diagnose.h"
#include "runner/process.h"

namespace memprobe {
namespace {

constexpr double kImportSeconds = 300;

Json to_json(const BatchNode& node) {
  Json object{{"kind", node.kind}, {"key", node.key}, {"children", Json::array()}};
  for (const BatchNode& child : node.children) object["children"].push_back(to_json(child));
  if (node.kind != "tensor") return object;
  const DtypeInfo& type = info(node.tensor.dtype);
  const Geometry geometry = geometry_of(node.tensor.shape, node.tensor.layout);
  object["tensor"] = {{"dtype", type.torch_name},
                      {"quantized", type.category == Category::quantized},
                      {"layout", name_of(node.tensor.layout)},
                      {"sizes", geometry.sizes},
                      {"strides", geometry.strides},
                      {"offset", geometry.offset},
                      {"storage_elements", geometry.storage_elements}};
  return object;
}

BatchView to_view(const Json& node) {
  BatchView view{node.at("kind"), node.at("type"),    node.at("type_id"),
                 node.at("key"),  node.at("content"), node.value("pinned", false)};
  for (const Json& child : node.value("children", Json::array())) view.children.push_back(to_view(child));
  return view;
}

/// None for the message that says the pin function is about to be called.
std::optional<Evidence> to_evidence(const std::string& message) {
  try {
    const Json reply = Json::parse(message);
    if (reply.contains("started")) return std::nullopt;
    if (reply.contains("trouble")) return Trouble{reply.at("trouble")};
    BatchEvidence evidence{to_view(reply.at("before")), to_view(reply.at("after"))};
    if (reply.contains("thrown")) evidence.thrown = reply.at("thrown").get<std::string>();
    return evidence;
  } catch (const Json::exception& error) {
    throw CannotCheck(std::string("Python's reply was damaged: ") + error.what());
  }
}

}  // namespace

Observation run_batch(const BatchRequest& request, const TorchInstall& torch, std::optional<int> gpu,
                      double timeout_seconds) {
  if (torch.python.empty())
    throw CannotCheck(
        "pinning a batch is Python code, and an unpacked LibTorch has no Python; give --torch an environment");
  auto [ours, theirs] = socket_pair(SOCK_STREAM);
  Channel channel(std::move(ours));
  Process python({.arguments = {torch.python, shared_path("worker/pin_batch.py"), request.function,
                                torch.root.parent_path(), std::to_string(gpu.value_or(-1))},
                  .descriptors = {theirs.get()}});
  theirs = {};
  static_cast<void>(channel.send(to_json(request.batch).dump(-1, ' ', false, Json::error_handler_t::replace)));

  Observation seen;
  bool started = false;
  auto deadline = seconds_from_now(kImportSeconds);
  while (python.wait_readable({channel.fd()}, deadline) && channel.read_available()) {
    while (const auto message = channel.next()) {
      if (auto evidence = to_evidence(*message)) {
        seen.evidence = std::move(*evidence);
        if (auto* batch = std::get_if<BatchEvidence>(&seen.evidence)) batch->really_pinned = gpu.has_value();
        return seen;
      }
      started = true;
      deadline = seconds_from_now(timeout_seconds);
    }
  }
  const auto status = python.wait_exit(std::min(deadline, seconds_from_now(10)));
  seen.ending = status ? Ending::died : Ending::timed_out;
  seen.wait_status = status.value_or(0);
  seen.output_tail = python.take_output();
  if (started) return seen;
  throw CannotCheck("Python " + (status ? describe_wait_status(*status) : "hung") +
                    " before it called the pin function" + last_words(seen.output_tail));
}

}  // namespace memprobe
