#include "supervisor/verdict/layers/modules.h"

#include <cxxabi.h>

#include <memory>

#include "common/base/numbers.h"
#include "common/base/phases.h"
#include "common/base/text.h"

namespace memprobe {
namespace {

/// One of like layers is shown by itself if it has this many times the bytes of their median, and this share of the
/// peak.
constexpr std::int64_t kStandOutFactor = 2;
constexpr double kLeastStandOutShare = 0.02;

}  // namespace

void KnownModels::update(KnownModels later) {
  for (auto& [address, module] : later.modules)
    module.has_trained = module.has_trained || (modules.contains(address) && modules.at(address).has_trained);
  later.modules.merge(modules);
  later.shares.merge(shares);
  later.prefetch_factor = std::max(later.prefetch_factor, prefetch_factor);
  *this = std::move(later);
}

/// The address of a module that has gone may be another's by now.
const KnownModule* KnownModels::running_in(const LayerRecord& layer) const {
  const auto found = modules.find(layer.module);
  return found != modules.end() && found->second.class_name.starts_with(printable(text_in(layer.module_class)))
             ? &found->second
             : nullptr;
}

std::optional<KnownModule> ModuleAccount::maker_of(const PeakSiteRecord& part, Role role) const {
  const LayerRecord& layer = part.layer;
  const KnownModule* running = models_.running_in(layer);
  // Outside any module, only a graph shows that some work belongs to the last one. The rest may be the next batch.
  const bool is_between = layer.module == 0 ? role == Role::activations || layer.node_type[0] != 0
                                            : running != nullptr && running->is_whole_model;
  if (const auto finished = models_.modules.find(layer.finished); is_between && finished != models_.modules.end()) {
    const std::string after(kAfterModule);
    return KnownModule{after + finished->second.name, after + finished->second.pattern, finished->second.class_name};
  }
  if (running != nullptr) return *running;
  const std::string class_name = printable(text_in(layer.module_class));
  return layer.module != 0 ? std::optional(KnownModule{class_name, class_name, class_name}) : std::nullopt;
}

std::vector<std::pair<KnownModule, std::int64_t>> ModuleAccount::owners_of(const PeakSiteRecord& part,
                                                                           Role role) const {
  std::vector<std::pair<KnownModule, std::int64_t>> owners;
  std::int64_t owned_bytes = 0;
  if (const auto shares = models_.shares.find(part.site); shares != models_.shares.end() && part.layer.module == 0) {
    for (const ModuleShare& share : shares->second) {
      if (share.role == role) owned_bytes += owners.emplace_back(models_.modules.at(share.module), share.bytes).second;
    }
  }
  const std::int64_t bytes = part.bytes.of(role);
  for (auto& [module, own_bytes] : owners)
    own_bytes = owned_bytes > bytes ? scaled(own_bytes, static_cast<double>(bytes) / static_cast<double>(owned_bytes))
                                    : own_bytes;
  if (const std::optional<KnownModule> maker = owners.empty() ? maker_of(part, role) : std::nullopt)
    owners.emplace_back(*maker, bytes);
  return owners;
}

ModuleAccount::ModuleAccount(const KnownModels& models, const std::vector<PeakSiteRecord>& parts,
                             std::int64_t peak_bytes)
    : models_(models) {
  for (const PeakSiteRecord& part : parts) {
    for (std::size_t role = 0; role < part.bytes.size(); ++role) {
      if (part.bytes[role] <= 0) continue;
      for (const auto& [module, bytes] : owners_of(part, static_cast<Role>(role)))
        by_name_.try_emplace(module.name, Entry{module}).first->second.roles[role] += bytes;
    }
  }
  fold(peak_bytes);
}

void ModuleAccount::fold(std::int64_t peak_bytes) {
  std::map<std::pair<std::string, std::string>, std::vector<Entry*>> alike;
  for (auto& [name, entry] : by_name_) alike[{entry.module.pattern, entry.module.class_name}].push_back(&entry);
  for (auto& [pattern, entries] : alike) {
    std::ranges::sort(entries, {}, [](const Entry* one) { return one->roles.total(); });
    const std::int64_t least_bytes = std::max(kStandOutFactor * entries[(entries.size() - 1) / 2]->roles.total(),
                                              scaled(peak_bytes, kLeastStandOutShare));
    const auto folded =
        std::ranges::count_if(entries, [&](const Entry* one) { return one->roles.total() < least_bytes; });
    for (Entry* entry : entries)
      entry->shown_name = folded > 1 && entry->roles.total() < least_bytes ? pattern.first : entry->module.name;
  }
}

std::vector<PeakModule> ModuleAccount::modules() const {
  std::map<std::pair<std::string, std::string>, RoleBytes> shown;
  for (const auto& [name, entry] : by_name_) {
    RoleBytes& roles = shown[{entry.shown_name, entry.module.class_name}];
    std::ranges::transform(roles, entry.roles, roles.begin(), std::plus());
  }
  std::vector<PeakModule> modules;
  modules.reserve(shown.size());
  for (const auto& [names, roles] : shown) modules.push_back({names.first, names.second, roles});
  std::ranges::stable_sort(modules, std::greater(), [](const PeakModule& one) { return one.roles.total(); });
  return modules;
}

std::string ModuleAccount::name_of(const PeakSiteRecord& part, Role role) const {
  std::optional<std::string> name;
  std::int64_t owned_bytes = 0;
  for (const auto& [module, bytes] : owners_of(part, role)) {
    owned_bytes += bytes;
    const std::string& own = by_name_.at(module.name).shown_name;
    name = name ? common_module(*name, own) : own;
  }
  // A look in the middle of a first step has seen only some of the owners, and so knows no more than their model.
  if (name && 4 * owned_bytes < 3 * part.bytes.of(role)) return name->substr(0, name->find_first_of(".["));
  return name.value_or("");
}

std::string common_module(std::string_view one, std::string_view other) {
  if (one == other) return std::string(one);
  for (std::string_view* name : {&one, &other})
    name->remove_prefix(name->starts_with(kAfterModule) ? kAfterModule.size() : 0);
  const auto ends_step = [](std::string_view name, std::size_t at) {
    return at == name.size() || name[at] == '.' || name[at] == '[';
  };
  auto length = static_cast<std::size_t>(std::ranges::mismatch(one, other).in1 - one.begin());
  while (length != 0 && !(ends_step(one, length) && ends_step(other, length))) --length;
  return std::string(one.substr(0, length));
}

std::string operator_of(const LayerRecord& layer) {
  const std::unique_ptr<char, decltype(&std::free)> type(
      abi::__cxa_demangle(text_in(layer.node_type).c_str(), nullptr, nullptr, nullptr), std::free);
  if (!type) return layer.node_type[0] != 0 ? "autograd.Function" : "";
  std::string name = type.get();
  name.erase(0, name.rfind(':') + 1);
  if (name == "PyNode") return "autograd.Function";
  name = name.substr(0, std::min(name.find("Backward"), name.find('>')));
  std::string snake;
  for (std::size_t i = 0; i < name.size(); ++i) {
    if (i != 0 && std::isupper(static_cast<unsigned char>(name[i])) != 0) snake += '_';
    snake += name[i];
  }
  return lowercase(snake);
}

Phase phase_of(const Stack& python_stack) {
  PhaseFinder finder;
  for (const Frame& frame : python_stack) {
    if (!frame.is_compiled) finder.add(frame.file, frame.function);
  }
  return finder.phase();
}

}  // namespace memprobe
