#include "in_process/program/holders/variables.h"

#include "common/base/users_files.h"
#include "in_process/guard/signals.h"
#include "in_process/program/holders/object_graph.h"
#include "in_process/program/holders/page_vector.h"
#include "in_process/program/holders/python_objects.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/python_frames.h"

namespace memprobe::guard {
namespace {

struct RunningFrame {
  std::uintptr_t address;
  std::int32_t offset;
  bool is_users;
};

constinit PageVector<ProgramVariable> program_variables;
constinit PageVector<RunningFrame> running_frames;
constinit std::uintptr_t notebook_globals = 0;

void add_program_variable(const ProgramVariable& variable, Tier tier, std::uintptr_t value, bool is_counted) {
  if (is_python_object(value) && program_variables.push_back(variable))
    add_variable(program_variables.size() - 1, tier,
                 {value, kind_of_object(value), is_counted ? Link::plain : Link::borrowed});
}

bool is_users_namespace(std::uintptr_t globals) {
  static FixedText<4096> file;
  const std::uintptr_t path = entry_named(globals, "__file__");
  if (path == 0) return ascii_in(entry_named(globals, "__name__")) == "__main__";
  std::string_view text = ascii_in(path);
  if (text.empty()) {
    copy_as_utf8(path, file);
    text = file.data();
  }
  return !text.empty() && is_users_python_file(text);
}

/// The names that IPython gives a cell's value come after the user's, and after `Out` and `_` come their aliases.
enum class NameRank : std::uint8_t { own, last_value, alias };

NameRank rank_in_notebook(std::string_view name) {
  const bool is_numbered =
      name.size() > 1 && name[0] == '_' && name.find_first_not_of("0123456789", 1) == std::string_view::npos;
  if (is_numbered || name == "_oh" || name == "get_ipython" || name == "exit" || name == "quit") return NameRank::alias;
  return name == "_" || name == "__" || name == "___" ? NameRank::last_value : NameRank::own;
}

void add_names(ProgramVariable variable, Tier tier, NameRank rank) {
  const bool is_notebook = variable.globals == notebook_globals;
  if (is_notebook) variable.code = 0;  // a later cell may read any variable, so none is idle
  std::uintptr_t value = 0;
  for (std::ptrdiff_t position = 0; object_api.next_entry(variable.globals, &position, &variable.name, &value) != 0;) {
    const std::string_view name = ascii_in(variable.name);
    if (!name.starts_with("__builtins") && (!is_notebook || rank_in_notebook(name) == rank))
      add_program_variable(variable, tier, value, true);
  }
}

/// An interactive Python keeps the last exception that nothing caught.
void add_last_traceback() {
  ProgramVariable variable{.globals = globals_of_module(entry_named(object_api.modules(), "sys"))};
  std::uintptr_t value = 0;
  for (std::ptrdiff_t position = 0; object_api.next_entry(variable.globals, &position, &variable.name, &value) != 0;) {
    if (ascii_in(variable.name) == "last_traceback") add_program_variable(variable, Tier::roundabout, value, false);
  }
}

void add_globals(const ProgramVariable& variable, bool is_users) {
  if (!add_root(variable.globals, ObjectKind::dict, is_users ? Tier::users : Tier::libraries) || !is_users) return;
  if (entry_named(variable.globals, "_oh") != 0) notebook_globals = variable.globals;
  add_names(variable, Tier::users, NameRank::own);
  if (variable.globals == notebook_globals) add_names(variable, Tier::users, NameRank::last_value);
}

void add_frame(const RunningFrame& running) {
  const FrameVariables frame(running.address);
  ProgramVariable variable{0, frame.globals(), frame.code(), frame.file(), frame.function(), running.offset, true};
  for (std::ptrdiff_t position = 0; position < frame.size(); ++position) {
    const FrameVariables::Variable own = frame.at(position);
    variable.name = own.name;
    add_program_variable(variable, running.is_users ? Tier::users : Tier::library_frames, own.value, own.is_counted);
  }
}

void add_frames(Tier tier) {
  for (const RunningFrame& running : running_frames) {
    if (running.is_users == (tier == Tier::users)) faults([&] { add_frame(running); });
  }
}

/// Knowing what comprehensions are filling spares many a walk over all objects. A frame does not say how much of its
/// stack is in use, but such a list lies below an iterator, and one that was freed is tracked no more.
void add_unfinished_lists(const FrameVariables& frame) {
  constexpr std::ptrdiff_t kSlotsLookedAt = 8;
  for (std::ptrdiff_t slot = 0; slot < kSlotsLookedAt; ++slot) {
    const std::uintptr_t list = frame.on_stack(slot);
    if (is_python_object(list) && type_name_of(list) == "list" && is_tracked(list) && reference_count_of(list) == 1 &&
        is_python_object(frame.on_stack(slot + 1)) && is_iterator(frame.on_stack(slot + 1)))
      add_temporary(list, ObjectKind::sequence);
  }
}

/// Those of the oldest thread come last, and of each thread the outermost.
void list_running_frames() {
  static PythonFrameText text;
  for (const void* thread = nullptr; (thread = older_python_thread(thread)) != nullptr;) {
    faults([&] {
      for (PythonFrames frames(thread); frames.advance();) {
        frames.decode(text);
        running_frames.push_back({frames.address(), frames.offset(), is_users_python_file(text.file.data())});
        if (frames_are_objects()) add_root(frames.address(), ObjectKind::frame, Tier::users);
      }
    });
  }
}

void add_modules() {
  std::uintptr_t name = 0;
  std::uintptr_t module = 0;
  for (std::ptrdiff_t position = 0; object_api.next_entry(object_api.modules(), &position, &name, &module) != 0;) {
    const std::uintptr_t globals = kind_of_object(module) == ObjectKind::module ? globals_of_module(module) : 0;
    if (globals != 0) add_globals({.globals = globals}, is_users_namespace(globals));
  }
}

}  // namespace

void walk_from_variables() {
  faults(list_running_frames);
  std::ranges::reverse(running_frames);
  for (const RunningFrame& running : running_frames) {
    faults([&] {
      const FrameVariables frame(running.address);
      const bool is_module = ascii_in(frame.function()) == "<module>";
      if (running.is_users)
        add_globals({0, frame.globals(), is_module ? frame.code() : 0, frame.file(), frame.function(), running.offset},
                    true);
    });
  }
  faults(add_modules);
  // What modules hold outlasts any call, so their paths get a start.
  constexpr int kHeadStart = 6;
  walk_some_steps(kHeadStart);
  add_frames(Tier::users);
  faults(add_last_traceback);
  for (const Tier tier : {Tier::users, Tier::roundabout}) walk_up_to(tier);
  if (notebook_globals != 0)
    faults([] { add_names({.globals = notebook_globals}, Tier::library_frames, NameRank::alias); });
  add_frames(Tier::library_frames);
  walk_up_to(Tier::library_frames);
  for (const RunningFrame& running : running_frames)
    faults([&] { add_unfinished_lists(FrameVariables(running.address)); });
  walk_up_to(Tier::library_frames);
}

const ProgramVariable& variable_numbered(std::uintptr_t number) { return program_variables[number]; }

void forget_variables() {
  program_variables.clear();
  running_frames.clear();
  notebook_globals = 0;
}

}  // namespace memprobe::guard
