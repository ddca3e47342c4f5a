#include "in_process/program/holders/paths.h"

#include <cstdio>
#include <utility>

#include "memprobe/walk_record.h"
#include "in_process/guard/signals.h"
#include "in_process/program/holders/object_graph.h"
#include "in_process/program/holders/python_objects.h"
#include "in_process/program/holders/torch_objects.h"
#include "in_process/program/holders/variables.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/python_frames.h"

namespace memprobe::guard {
namespace {

/// Of a longer path, such as along a linked list, the start is kept.
constexpr std::size_t kMostPathObjects = 64;
/// Nobody needs to know which entry of a larger container it is.
constexpr std::ptrdiff_t kMostEntriesSearched = 1024;
constexpr std::ptrdiff_t kEntriesInContainer = 16;
constexpr std::ptrdiff_t kEntriesInSet = 24;

using StepText = FixedText<160>;

StepText text_of(std::uintptr_t string) {
  StepText text;
  copy_as_utf8(string, std::span(text).first(text.size() / 2));
  return text;
}

class PathWriter {
 public:
  explicit PathWriter(Message& message) : message_(message), count_place_(message.add(steps_)) {}
  PathWriter(const PathWriter&) = delete;
  PathWriter& operator=(const PathWriter&) = delete;
  ~PathWriter() { message_.rewrite(count_place_, steps_); }

  void start_at(const WalkedObject& root) {
    if (root.kind == ObjectKind::variable) return start_at_variable(root);
    has_attributes_ = root.is_namespace;
    if (root.is_namespace)
      return add(StepKind::name, text_of(entry_named(root.address, "__name__")).data(), 0,
                 root.tier == Tier::libraries);
    add(StepKind::nameless, is_pythons(root.kind) ? type_name_of(root.address) : "Tensor");
  }

  void step(const WalkedObject& from, const WalkedObject& to) {
    const bool are_attributes = std::exchange(has_attributes_, false);
    const bool follows_variable = std::exchange(is_in_variable_, false);
    if (from.kind == ObjectKind::variable) return void(is_in_variable_ = true);
    if (from.kind == ObjectKind::cell) return follows_variable ? void() : attribute("cell_contents");
    if (!is_pythons(from.kind) || !is_pythons(to.kind)) return step_in_libtorch(from, to);
    if (step_to_entry(from, to.address, are_attributes) || step_to_local(from, to.address) ||
        step_to_attribute(from, to.address))
      return;
    step_by_kinds(from, to);
  }

 private:
  void add(StepKind kind, std::string_view text, std::ptrdiff_t entries = 0, bool is_librarys = false) {
    message_.add(StepRecord{kind, is_librarys, static_cast<std::uint32_t>(entries)});
    message_.add_text(text);
    ++steps_;
  }

  void attribute(std::string_view name) { add(StepKind::attribute, name); }

  void start_at_variable(const WalkedObject& root) {
    const ProgramVariable& variable = variable_numbered(root.address);
    StepText text{};
    const StepText module = text_of(entry_named(variable.globals, "__name__"));
    std::string_view name = module.data();
    // The user's functions need no more than their names, and a library's the last part of their module's.
    if (variable.is_local) name.remove_prefix(root.tier == Tier::users ? name.size() : name.rfind('.') + 1);
    if (!name.empty() && name != "__main__") std::snprintf(text.data(), text.size(), "%s.", name.data());
    if (variable.is_local) append_text(text, text_of(variable.function).data());
    if (variable.is_local) append_text(text, "(): ");
    append_text(text, text_of(variable.name).data());
    add(StepKind::name, text.data());
  }

  void item(std::uintptr_t key, std::ptrdiff_t entries) {
    StepText text{'*'};
    int overflow = 0;
    if (key != 0 && type_name_of(key) == "int")
      std::snprintf(text.data(), text.size(), "%lld", object_api.number_in(key, &overflow));
    if (key != 0 && type_name_of(key) == "str") std::snprintf(text.data(), text.size(), "'%.80s'", text_of(key).data());
    add(StepKind::item, overflow == 0 ? text.data() : "*", entries);
  }

  void step_in_libtorch(const WalkedObject& from, const WalkedObject& to) {
    if (from.kind == ObjectKind::tensor && to.kind == ObjectKind::node) attribute("grad_fn");
    if (from.kind == ObjectKind::tensor && to.kind == ObjectKind::tensor)
      attribute(is_gradient_of(from.address, to.address) ? "grad" : "_base");
  }

  bool step_to_entry(const WalkedObject& from, std::uintptr_t value, bool are_attributes) {
    if (from.kind != ObjectKind::dict && from.kind != ObjectKind::sequence) return false;
    const auto entries = field<std::ptrdiff_t>(from.address, kEntriesInContainer);
    if (entries > kMostEntriesSearched && !are_attributes) {
      item(0, entries);
      return true;
    }
    if (from.kind == ObjectKind::dict) {
      const std::uintptr_t key = key_holding(from.address, value);
      if (key != 0) are_attributes ? attribute(text_of(key).data()) : item(key, entries);
      return key != 0;
    }
    const std::span<const std::uintptr_t> items = items_of(from.address);
    StepText text;
    std::snprintf(text.data(), text.size(), "%td", std::ranges::find(items, value) - items.begin());
    if (std::ranges::count(items, value) != 0) add(StepKind::item, text.data(), entries);
    return std::ranges::count(items, value) != 0;
  }

  bool step_to_local(const WalkedObject& from, std::uintptr_t value) {
    const bool is_generator = from.kind == ObjectKind::generator && !frames_are_objects();
    if (!is_generator && from.kind != ObjectKind::frame) return false;
    const FrameVariables frame =
        is_generator ? FrameVariables::of_generator(from.address) : FrameVariables::of_frame_object(from.address);
    for (std::ptrdiff_t position = 0; position < frame.size(); ++position) {
      if (frame.at(position).value != value) continue;
      if (is_generator) attribute(frame_attribute_of(from.address));
      attribute("f_locals");
      item(frame.at(position).name, 0);
      is_in_variable_ = true;
      return true;
    }
    return false;
  }

  bool step_to_attribute(const WalkedObject& from, std::uintptr_t value) {
    const std::uintptr_t* place = object_api.dict_place(from.address);
    const std::uintptr_t dict = place != nullptr ? *place : 0;
    has_attributes_ = dict == value;
    if (has_attributes_) return true;
    const std::string_view member = member_holding(from.address, value);
    const std::uintptr_t key = member.empty() && dict != 0 ? key_holding(dict, value) : 0;
    if (key != 0 || !member.empty()) attribute(key != 0 ? text_of(key).data() : member);
    return key != 0 || !member.empty();
  }

  static std::string_view frame_attribute_of(std::uintptr_t generator) {
    const std::string_view type = type_name_of(generator);
    return type == "generator" ? "gi_frame" : (type == "coroutine" ? "cr_frame" : "ag_frame");
  }

  /// For fields that only a function gives away.
  void step_by_kinds(const WalkedObject& from, const WalkedObject& to) {
    using enum ObjectKind;
    struct Field {
      ObjectKind from;
      ObjectKind to;
      const char* name;
    };
    static constexpr auto kFields = std::to_array<Field>({
        {exception, traceback, "__traceback__"},
        {exception, exception, "__context__"},
        {exception, sequence, "args"},
        {traceback, traceback, "tb_next"},
        {traceback, frame, "tb_frame"},
        {frame, frame, "f_back"},
        {function, sequence, "__defaults__"},
        {function, dict, "__kwdefaults__"},
        {python_tensor, dict, "_backward_hooks"},
        {python_tensor, python_node, "grad_fn"},
    });
    for (const Field& known : kFields) {
      if (known.from == from.kind && known.to == to.kind) return attribute(known.name);
    }
    if (from.kind == array) return data_of_array(from.address).base == to.address ? attribute("base") : item(0, 0);
    if (from.kind == generator && to.kind == frame) return attribute(frame_attribute_of(from.address));
    if (to.kind == type) return attribute("__class__");
    if (from.kind == dict) attribute("keys()");
    if (from.kind == dict || from.kind == collection) {
      const bool is_set = from.kind == collection && type_name_of(from.address).ends_with("set");
      return item(0, field<std::ptrdiff_t>(from.address, is_set ? kEntriesInSet : kEntriesInContainer));
    }
    add(StepKind::nameless, type_name_of(to.address));
  }

  Message& message_;
  std::uint32_t steps_ = 0;
  std::uint32_t count_place_;
  bool has_attributes_ = false;  ///< the last object is the dict of the one before
  bool is_in_variable_ = false;  ///< or the value of a variable, which may be its cell
};

/// Each piece of garbage has a referrer that is garbage, so going back along those ends in a cycle. This returns an
/// object on it, one of the program's own classes if it can.
std::uint32_t start_of_cycle(std::uint32_t object) {
  const std::span<const WalkedObject> all = walked_objects();
  std::uint32_t fast = all[object].parent;
  for (; fast != object && fast != kNoObject; fast = all[all[fast].parent].parent) object = all[object].parent;
  const auto rank = [&](std::uint32_t one) {
    return std::tuple(!is_pythons(all[one].kind),
                      !is_pythons(all[one].kind) || !is_of_class_statement(all[one].address), one);
  };
  std::uint32_t best = fast;
  for (std::uint32_t one = all[fast].parent; one != fast; one = all[one].parent)
    best = rank(one) < rank(best) ? one : best;
  return best;
}

}  // namespace

void write_path_to(std::uint32_t object, Message& message) {
  const std::span<const WalkedObject> all = walked_objects();
  PathWriter writer(message);
  faults([&] {
    const std::uint32_t cycle = all[object].through == kGarbage ? start_of_cycle(object) : kNoObject;
    std::array<std::uint32_t, kMostPathObjects> backwards{};
    std::size_t count = 0;
    for (std::uint32_t one = cycle != kNoObject ? cycle : object; one != kNoObject; one = all[one].parent) {
      backwards[count++ % kMostPathObjects] = one;
      if (one == cycle && count > 1) break;
    }
    const auto from_start = [&](std::size_t position) {
      return all[backwards[(count - 1 - position) % kMostPathObjects]];
    };
    writer.start_at(from_start(0));
    for (std::size_t position = 1; position < std::min(count, kMostPathObjects); ++position) {
      if (is_of_graph(from_start(position - 1).kind) && cycle == kNoObject) break;
      writer.step(from_start(position - 1), from_start(position));
    }
  });
}

}  // namespace memprobe::guard
