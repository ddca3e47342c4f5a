#include "supervisor/libtorch/python_worker.h"

#include <sys/socket.h>

#include "common/base/errors.h"
#include "common/base/names.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"

namespace memprobe {
namespace {

Json to_json(const BatchNode& node) {
  Json object{{"kind", node.kind}, {"key", node.key}, {"children", Json::array()}};
  for (const BatchNode& child : node.children) object["children"].push_back(to_json(child));
  if (node.kind != "tensor") return object;
  const DtypeInfo& type = info(node.tensor.dtype);
  const Geometry geometry = geometry_of(node.tensor);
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
  BatchView view{node.at("kind"),     node.at("type"),    node.at("type_id"),
                 node.at("key"),      node.at("content"), node.value("pinned", false),
                 node.at("attribute")};
  if (node.contains("own_pin_ran")) view.own_pin = node.at("own_pin_ran") ? OwnPin::ran : OwnPin::passed_over;
  for (const Json& child : node.value("children", Json::array())) view.children.push_back(to_view(child));
  return view;
}

Message decode_reply(std::string_view message) {
  try {
    const Json reply = Json::parse(message);
    if (reply.contains("started")) return Heartbeat{};
    if (reply.contains("broken_torch")) return Trouble{Obstacle::broken_torch, reply.at("broken_torch")};
    if (reply.contains("not_on_device")) return Trouble{Obstacle::not_on_device, reply.at("not_on_device")};
    if (reply.contains("trouble")) return Trouble{Obstacle::failed, reply.at("trouble")};
    BatchEvidence evidence{to_view(reply.at("before")), to_view(reply.at("after"))};
    if (reply.contains("thrown")) evidence.thrown = reply.at("thrown").get<std::string>();
    return evidence;
  } catch (const Json::exception& error) {
    throw CannotCheck(std::string("Python's reply was damaged: ") + error.what());
  }
}

class BatchTask final : public Task {
 public:
  BatchTask(Command command, const BatchRequest& request, const Limits& limits, bool on_gpu, Symbolizer& symbolizer)
      : on_gpu_(on_gpu) {
    auto [ours, theirs] = socket_pair(SOCK_STREAM);
    command.descriptors = {theirs.get()};
    target_ = {python_.emplace(command).pid(), Channel(std::move(ours)), {}, decode_reply};
    theirs = {};
    const Json batch = request.source.empty() ? to_json(request.batch) : Json();
    static_cast<void>(target_.channel.send(batch.dump(-1, ' ', false, Json::error_handler_t::replace)));
    watch_.emplace(*python_, target_, -1, limits, symbolizer);
  }

  [[nodiscard]] Wakeup wakeup() const override { return watch_->wakeup(); }

  std::optional<std::vector<Observation>> advance() override {
    auto seen = watch_->advance();
    if (!seen) return std::nullopt;
    seen->process.wait_status = python_->end();
    seen->process.output_tail = python_->take_output();
    if (auto* batch = std::get_if<BatchEvidence>(&seen->evidence)) batch->really_pinned = on_gpu_;
    return std::vector{std::move(*seen)};
  }

 private:
  bool on_gpu_;
  std::optional<Process> python_;
  CaseProcess target_;
  std::optional<ProcessWatch> watch_;
};

}  // namespace

std::string python_of(const TorchInstall& torch) {
  if (torch.python.empty())
    throw CannotCheck(Obstacle::unsuited_torch,
                      "this case is Python code, and an unpacked LibTorch has no Python; give --torch an environment");
  return torch.python;
}

std::unique_ptr<Task> start_batch(const BatchRequest& request, const Limits& limits, const TorchInstall& torch,
                                  const std::string& device, const Words& modules, Symbolizer& symbolizer) {
  Command command{.arguments = {python_of(torch), "-B", shared_path("python/pin_batch.py"), request.function,
                                torch.root.parent_path(), device, request.source},
                  .environment = {{"PYTHONSAFEPATH", ""}}};
  command.arguments.insert(command.arguments.end(), modules.begin(), modules.end());
  // Importing torch takes more memory than most batches do, so only the time is limited.
  return std::make_unique<BatchTask>(command, request, Limits{limits.timeout_seconds}, device != "cpu", symbolizer);
}

}  // namespace memprobe
