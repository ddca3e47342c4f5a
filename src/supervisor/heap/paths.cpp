#include "supervisor/heap/paths.h"

#include <algorithm>

#include "common/base/text.h"

namespace memprobe::heap {
namespace {

/// Of a longer path, such as along a linked list, the start is kept.
constexpr std::size_t kMostPathObjects = 64;
/// Nobody needs to know which entry of a larger container it is.
constexpr std::uint64_t kMostEntriesSearched = 1024;
constexpr std::size_t kMostStepBytes = 80;

bool looks_like_a_name(std::string_view text) {
  return std::ranges::all_of(text, [](unsigned char one) {
    return std::isalnum(one) != 0 || one >= 0x80 ||
           std::string_view("_-./").find(static_cast<char>(one)) != std::string_view::npos;
  });
}

/// The name of the slot or C field at that offset, or nothing. A type lists those as an array of PyMemberDef.
std::string member_at(PythonObjects& python, Address object, std::uint64_t offset) {
  enum MemberField : std::uint8_t { member_name = 0, member_offset = 16, member_bytes = 40 };
  constexpr int kMostTried = 4096;
  int tried = 0;
  for (Address type = python.field(object, python.layout.ob_type); type != 0 && ++tried < kMostTried;
       type = python.field(type, python.layout.tp_base)) {
    for (Address member = python.field(type, python.layout.tp_members);
         python.field(member, member_name) != 0 && ++tried < kMostTried; member += member_bytes) {
      if (python.field(member, member_offset) == offset)
        return python.memory.text_at(python.field(member, member_name), kMostStepBytes);
    }
  }
  return "";
}

/// For fields that only a function gives away.
const char* field_between(ObjectKind from, ObjectKind to) {
  using enum ObjectKind;
  struct Field {
    ObjectKind from;
    ObjectKind to;
    const char* name;
  };
  static constexpr auto kFields = std::to_array<Field>({
      {exception, traceback, "__traceback__"},
      {exception, exception, "__context__"},
      {exception, tuple, "args"},
      {traceback, traceback, "tb_next"},
      {traceback, frame, "tb_frame"},
      {frame, frame, "f_back"},
      {function, tuple, "__defaults__"},
      {function, dict, "__kwdefaults__"},
      {python_tensor, dict, "_backward_hooks"},
      {python_tensor, python_node, "grad_fn"},
  });
  const auto* known = std::ranges::find_if(kFields, [&](const Field& one) { return one.from == from && one.to == to; });
  if (known != kFields.end()) return known->name;
  return from == array ? "base" : (to == type ? "__class__" : nullptr);
}

}  // namespace

class PathFinder::Writer {
 public:
  explicit Writer(PathFinder& finder) : finder_(finder), python_(finder.heap_.python) {}

  void start_at(const WalkedObject& root) {
    if (root.kind == ObjectKind::variable) return start_at_variable(root);
    keys_ = root.is_namespace ? Keys::declared : Keys::items;
    if (root.is_namespace) return add(StepKind::name, module_name_in(root.address), 0, root.tier == Tier::libraries);
    add(StepKind::nameless, is_pythons(root.kind) ? python_.type_name_of(root.address) : "Tensor");
  }

  void step(const WalkedObject& from, const WalkedObject& to) {
    const Keys keys = std::exchange(keys_, Keys::items);
    const bool follows_variable = std::exchange(is_in_variable_, false);
    if (from.kind == ObjectKind::variable) return leave_variable(to);
    if (from.kind == ObjectKind::cell) return follows_variable ? void() : attribute("cell_contents");
    if (!is_pythons(from.kind) || !is_pythons(to.kind)) return step_in_libtorch(from, to);
    classes_.push_back(from.kind == ObjectKind::type ? from.address
                                                     : python_.field(from.address, python_.layout.ob_type));
    const std::uint64_t entries = finder_.graph_.walked_entries_of(from);
    const bool is_searched = entries <= kMostEntriesSearched || keys != Keys::items;
    const Label label = is_searched ? finder_.label_between(from, to.address) : Label();
    switch (label.form) {
      case Label::key: return step_by_key(label.value, keys, entries);
      case Label::index: return add(StepKind::item, std::to_string(label.value), entries);
      case Label::is_key: attribute("keys()"); [[fallthrough]];
      case Label::any_item: return add(StepKind::item, kAnyKey, entries);
      case Label::attribute: return step_by_key(label.value, Keys::attributes, 0);
      case Label::attributes: return enter_attributes(from);
      case Label::local: return step_to_local(from, label.value);
      default: return entries != 0 ? add(StepKind::item, kAnyKey, entries) : step_to_field(from, to, label);
    }
  }

  HolderPath steps;

 private:
  /// What the keys of the last object are.
  enum class Keys : std::uint8_t { items, attributes, declared };

  void add(StepKind kind, const std::string& text, std::uint64_t entries = 0, bool is_library_owned = false) {
    steps.push_back({kind, printable(text), static_cast<std::uint32_t>(std::min<std::uint64_t>(entries, UINT32_MAX)),
                     is_library_owned});
  }

  void attribute(const std::string& name) { add(StepKind::attribute, name); }
  std::string text_of(Address string) { return python_.text_of(string, kMostStepBytes); }
  std::string module_name_in(Address globals) { return text_of(python_.entry_named(globals, "__name__")); }

  /// The user's functions need no more than their names, and a library's the last part of their module's.
  void start_at_variable(const WalkedObject& root) {
    const ProgramVariable& variable = finder_.variables_.numbered(root.address);
    if (variable.name == 0) return;
    std::string text = module_name_in(variable.globals);
    if (variable.is_local) text.erase(0, root.tier == Tier::users ? text.size() : text.rfind('.') + 1);
    text = text.empty() || text == "__main__" ? "" : text + ".";
    if (variable.is_local) text += text_of(python_.field(variable.code, python_.layout.co_name)) + "(): ";
    add(StepKind::name, text + (python_.is_interned(variable.name) ? text_of(variable.name) : "globals()[*]"));
    steps.back().is_of_library_call = variable.is_local && root.tier == Tier::library_frames;
  }

  /// An exception that is being handled has no name.
  void leave_variable(const WalkedObject& value) {
    is_in_variable_ = true;
    if (steps.empty()) start_at(value);
  }

  /// `nn.Sequential` numbers its layers with strings.
  void step_by_key(Address key, Keys keys, std::uint64_t entries) {
    std::string name = text_of(key);
    const bool is_layer = !steps.empty() && steps.back().text == "_modules" && !name.empty() && name.size() <= 3 &&
                          name.find_first_not_of("0123456789") == std::string::npos;
    if (keys == Keys::declared && !python_.is_interned(key)) name.clear();
    if (keys != Keys::declared && !is_layer) name = finder_.name_in_source(key, classes_);
    if (keys != Keys::items) return attribute(name.empty() ? kAnyKey : name);
    add(StepKind::item, name.empty() ? kAnyKey : "'" + name + "'", entries);
  }

  void enter_attributes(const WalkedObject& from) {
    if (from.kind == ObjectKind::frame || from.kind == ObjectKind::generator) return attribute("f_locals");
    keys_ = from.kind == ObjectKind::type || from.kind == ObjectKind::module ? Keys::declared : Keys::attributes;
  }

  void step_to_local(const WalkedObject& from, Address name) {
    if (from.kind == ObjectKind::generator) attribute(frame_attribute_of(from.address));
    attribute("f_locals");
    add(StepKind::item, "'" + text_of(name) + "'");
    is_in_variable_ = true;
  }

  void step_to_field(const WalkedObject& from, const WalkedObject& to, Label label) {
    if (from.kind == ObjectKind::generator && to.kind == ObjectKind::frame)
      return attribute(frame_attribute_of(from.address));
    const std::string member = label.form == Label::offset ? member_at(python_, from.address, label.value) : "";
    if (!member.empty() && !member.ends_with("offset__")) return attribute(member);
    const char* known = field_between(from.kind, to.kind);
    known != nullptr ? attribute(known) : add(StepKind::nameless, python_.type_name_of(to.address));
  }

  void step_in_libtorch(const WalkedObject& from, const WalkedObject& to) {
    if (from.kind == ObjectKind::tensor && to.kind == ObjectKind::node) attribute("grad_fn");
    if (from.kind != ObjectKind::tensor || to.kind != ObjectKind::tensor) return;
    TorchObjects& torch = finder_.heap_.torch;
    if (torch.gradient_of(from.address) == to.address) return attribute("grad");
    if (torch.data_of_tensor(from.address) == torch.data_of_tensor(to.address)) attribute("_base");
  }

  const char* frame_attribute_of(Address generator) {
    const std::string type = python_.type_name_of(generator);
    return type == "generator" ? "gi_frame" : (type == "coroutine" ? "cr_frame" : "ag_frame");
  }

  PathFinder& finder_;
  PythonObjects& python_;
  std::vector<Address> classes_;
  Keys keys_ = Keys::items;
  bool is_in_variable_ = false;  ///< the last object is the value of a variable, which may be its cell
};

Label PathFinder::label_between(const WalkedObject& from, Address target) {
  std::optional<Label> found;
  if (heap_.python.kind_of(from.address) != from.kind) return {};
  visit_python_references(heap_.python, from.address, from.kind, {[&](const Reference& reference) {
                            if (reference.target == target && !found) found = reference.label;
                          }});
  return found.value_or(graph_.first_label_between(from.address, target));
}

/// It reads only as much code as it takes: the classes on the path, and then all that the walk has met.
std::string PathFinder::name_in_source(Address string, const std::vector<Address>& classes) {
  PythonObjects& python = heap_.python;
  std::string name = python.text_of(string, kMostStepBytes);
  // Python interns each constant that could be an identifier.
  const bool is_identifier =
      std::ranges::all_of(name, [](unsigned char one) { return std::isalnum(one) != 0 || one == '_'; });
  if (name.empty() || !looks_like_a_name(name) || (is_identifier && !python.is_interned(string))) return "";
  for (auto type = classes.rbegin(); type != classes.rend() && !source_names_.has(string); ++type)
    source_names_.add_class(*type);
  if (!source_names_.has(string) && !std::exchange(knows_functions_, true)) {
    for (const RunningFrame& frame : variables_.frames()) source_names_.add_code(frame.code);
    for (const WalkedObject& object : graph_.objects()) {
      if (object.kind == ObjectKind::function)
        source_names_.add_code(python.field(object.address, python.layout.func_code));
    }
  }
  return source_names_.has(string) ? name : "";
}

/// Each piece of garbage has a referrer that is garbage, so going back along those ends in a cycle. This returns an
/// object on it, one of the program's own classes if it can.
std::uint32_t PathFinder::start_of_cycle(std::uint32_t object) const {
  const std::deque<WalkedObject>& all = graph_.objects();
  std::uint32_t fast = all[object].parent;
  for (; fast != object && fast != kNoObject; fast = all[all[fast].parent].parent) object = all[object].parent;
  const auto rank = [&](std::uint32_t one) {
    const bool is_python = is_pythons(all[one].kind);
    return std::tuple(!is_python, !is_python || !heap_.python.type_of(all[one].address).is_of_class_statement, one);
  };
  std::uint32_t best = fast;
  for (std::uint32_t one = all[fast].parent; one != fast; one = all[one].parent)
    best = rank(one) < rank(best) ? one : best;
  return best;
}

HolderPath PathFinder::path_to(std::uint32_t object) {
  const std::deque<WalkedObject>& all = graph_.objects();
  const std::uint32_t cycle = all[object].through == kNoPath ? start_of_cycle(object) : kNoObject;
  std::array<std::uint32_t, kMostPathObjects> backwards{};
  std::size_t count = 0;
  for (std::uint32_t one = cycle != kNoObject ? cycle : object; one != kNoObject && count <= all.size();
       one = all[one].parent) {
    backwards.at(count++ % kMostPathObjects) = one;
    if (one == cycle && count > 1) break;
  }
  const auto from_start = [&](std::size_t position) {
    return all[backwards.at((count - 1 - position) % kMostPathObjects)];
  };
  std::vector<WalkedObject> objects;
  for (std::size_t position = 0; position < std::min(count, kMostPathObjects); ++position)
    objects.push_back(from_start(position));
  if (HolderPath told = cycle != kNoObject ? by_its_cause(objects) : by_its_cache(objects); !told.empty()) return told;
  Writer writer(*this);
  writer.start_at(objects[0]);
  for (std::size_t position = 1; position < objects.size(); ++position) {
    if (is_of_graph(objects[position - 1].kind) && cycle == kNoObject) break;
    writer.step(objects[position - 1], objects[position]);
  }
  return std::move(writer.steps);
}

}  // namespace memprobe::heap
