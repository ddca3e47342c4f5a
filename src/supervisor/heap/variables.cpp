#include "supervisor/heap/variables.h"

#include <set>

#include "common/base/python_files.h"

namespace memprobe::heap {
namespace {

constexpr std::size_t kMostNameBytes = 64;

}  // namespace

Variables::Variables(PythonObjects& python, ObjectGraph& graph, OwnPackages own_packages)
    : python_(python), graph_(graph), threads_(read_threads(python)), own_packages_(std::move(own_packages)) {
  Words files;
  for (const RunningFrame& frame : threads_.frames) files.push_back(file_of(frame));
  own_packages_.learn_from(files);
}

Variables::NameRank Variables::rank_in_notebook(std::string_view name) {
  const bool is_numbered =
      name.size() > 1 && name[0] == '_' && name.find_first_not_of("0123456789", 1) == std::string_view::npos;
  if (is_numbered || name == "_oh" || name == "get_ipython" || name == "exit" || name == "quit") return NameRank::alias;
  return name == "_" || name == "__" || name == "___" ? NameRank::last_value : NameRank::own;
}

std::string Variables::file_of(const RunningFrame& frame) {
  return python_.text_of(python_.field(frame.code, python_.layout.co_filename));
}

bool Variables::is_users(const std::string& file) const {
  return is_users_python_file(file) || own_packages_.has(file);
}

void Variables::add(const ProgramVariable& variable, Tier tier, const Reference& value) {
  if (value.kind == ObjectKind::none) return;
  variables_.push_back(variable);
  graph_.add_variable(static_cast<std::uint32_t>(variables_.size() - 1), tier, value);
}

void Variables::add_names(ProgramVariable variable, Tier tier, NameRank rank) {
  for (const auto& [key, value] : python_.copy_entries_of(variable.globals)) {
    const std::string name = python_.text_of(variable.name = key, kMostNameBytes);
    if (!name.starts_with("__builtins") && (variable.globals != notebook_globals_ || rank_in_notebook(name) == rank))
      add(variable, tier, {value, python_.kind_of(value)});
  }
}

/// Other modules may read a module's variables, or a notebook's later cells. Only a script has them to itself.
void Variables::add_users_globals(Address globals, const RunningFrame* frame) {
  if (python_.kind_of(globals) != ObjectKind::dict || !graph_.add_namespace(globals, ObjectKind::dict, Tier::users))
    return;
  if (python_.entry_named(globals, "_oh") != 0) notebook_globals_ = globals;
  ProgramVariable variable{.globals = globals};
  if (frame != nullptr && python_.text_of(python_.field(frame->code, python_.layout.co_name)) == "<module>") {
    const Address file = python_.entry_named(globals, "__file__");
    const bool is_script = python_.text_of(python_.entry_named(globals, "__name__")) == "__main__" &&
                           (file != 0 ? python_.text_of(file) : "<string>") == file_of(*frame);
    variable = {0, globals, frame->code, frame->offset, false, !is_script || globals == notebook_globals_};
  }
  add_names(variable, Tier::users, NameRank::own);
  if (globals == notebook_globals_ && prefers_last_values_) add_names(variable, Tier::users, NameRank::last_value);
}

/// A job has thousands of modules, and one of a package says whose the others are.
void Variables::add_users_modules() {
  std::set<std::string> libraries;
  for (const auto& [key, module] : python_.copy_entries_of(python_.place.modules)) {
    const std::string name = python_.text_of(key, kMostNameBytes);
    const std::string package = name.substr(0, name.find('.'));
    if (libraries.contains(package) || python_.kind_of(module) != ObjectKind::module) continue;
    const Address globals = python_.globals_of_module(module);
    const std::string file = python_.text_of(python_.entry_named(globals, "__file__"));
    if (file.empty() ? name == "__main__" : is_users(file))
      add_users_globals(globals, nullptr);
    else if (file.starts_with('/'))
      libraries.insert(package);
  }
}

void Variables::add_all_users_globals() {
  for (const RunningFrame& frame : threads_.frames) {
    if (python_.layout.frames_are_objects()) graph_.add_namespace(frame.address, ObjectKind::frame, Tier::users);
    if (is_users(file_of(frame))) add_users_globals(frame.globals, &frame);
  }
  add_users_modules();
}

void Variables::add_frames(Tier tier, const std::function<void(std::size_t)>& walk) {
  for (const RunningFrame& frame : threads_.frames) {
    if (is_users(file_of(frame)) != (tier == Tier::users)) continue;
    const std::size_t first = graph_.objects().size();
    for (const FrameVariable& own : frame.variables)
      add({own.name, frame.globals, frame.code, frame.offset, true, own.is_shared}, tier, own.value);
    walk(first);
  }
}

/// An interactive Python keeps the last exception that nothing caught.
void Variables::add_exceptions() {
  const Address globals = python_.globals_of("sys");
  for (const auto& [key, value] : python_.copy_entries_of(globals)) {
    constexpr std::string_view kName = "last_traceback";
    if (python_.length_of(key) == kName.size() && python_.text_of(key) == kName)
      add({key, globals}, Tier::roundabout, {value, python_.kind_of(value), Link::borrowed});
  }
}

void Variables::add_handled_exceptions() {
  for (const Address exception : threads_.handled_exceptions)
    add({}, Tier::library_frames, {exception, ObjectKind::exception});
}

void Variables::walk_from_programs() {
  add_all_users_globals();
  // What modules hold outlasts any call, and a caller's variables outlast those of its callee. So each gets a start.
  constexpr int kHeadStart = 6;
  graph_.walk_some_steps(kHeadStart, Tier::users, 1);
  add_frames(Tier::users, [&](std::size_t first) { graph_.walk_some_steps(kHeadStart, Tier::users, first); });
  add_exceptions();
  for (const Tier tier : {Tier::users, Tier::roundabout}) graph_.walk_up_to(tier);
  if (notebook_globals_ != 0) add_names({.globals = notebook_globals_}, Tier::library_frames, NameRank::alias);
  add_frames(Tier::library_frames,
             [&](std::size_t first) { graph_.walk_some_steps(kHeadStart, Tier::library_frames, first); });
  add_handled_exceptions();
  for (const Tier tier : {Tier::library_frames, Tier::bulk}) graph_.walk_up_to(tier);
}

/// A slot may be stale, and point to a list that a library keeps. But the one that a comprehension fills lies below its
/// iterator.
void Variables::walk_from_temporaries() {
  using enum ObjectKind;
  const auto is_iterator = [&](Address object) {
    const ObjectKind kind = python_.kind_of(object);
    return kind == generator || (kind == other && python_.type_name_of(object).find("iter") != std::string::npos);
  };
  for (const RunningFrame& frame : threads_.frames) {
    for (std::size_t slot = 0; slot < frame.stack.size(); ++slot) {
      const Address value = frame.stack[slot];
      const ObjectKind kind = python_.kind_of(value);
      const bool is_being_filled = kind == list && slot + 1 < frame.stack.size() && is_iterator(frame.stack[slot + 1]);
      if (kind == python_tensor ||
          ((kind == array || kind == tuple || is_being_filled) && python_.reference_count_of(value) == 1))
        graph_.add_temporary(value, kind);
    }
  }
  graph_.walk_up_to(Tier::bulk);
}

void Variables::walk_from_libraries() {
  for (const auto& [name, module] : python_.copy_entries_of(python_.place.modules)) {
    const Address globals = python_.kind_of(module) == ObjectKind::module ? python_.globals_of_module(module) : 0;
    if (python_.kind_of(globals) == ObjectKind::dict) graph_.add_namespace(globals, ObjectKind::dict, Tier::libraries);
  }
  graph_.walk_up_to(Tier::libraries);
}

void Variables::read_ahead() {
  for (const RunningFrame& frame : threads_.frames) {
    for (const FrameVariable& own : frame.variables) graph_.read_ahead(own.value);
    if (is_users(file_of(frame)))
      python_.visit_entries(frame.globals, [&](Address /*name*/, Address value) {
        graph_.read_ahead({value, python_.kind_of(value)});
      });
  }
}

/// A first reading takes long enough for a step of the program to pass, as it meets each type and page anew.
void Variables::walk_from_oldest_of_users() {
  read_ahead();
  python_.memory.forget_all();
  threads_ = read_threads(python_);
  read_ahead();
  prefers_last_values_ = false;
  add_all_users_globals();
  graph_.walk_up_to(Tier::users);
  add_frames(Tier::users, [&](std::size_t first) { graph_.walk_up_to(Tier::users, first); });
  add_exceptions();
  for (const Tier tier : {Tier::roundabout, Tier::bulk}) graph_.walk_up_to(tier);
}

void Variables::walk_from_oldest_of_libraries() {
  for (const NameRank rank : {NameRank::last_value, NameRank::alias}) {
    if (notebook_globals_ != 0) add_names({.globals = notebook_globals_}, Tier::libraries, rank);
  }
  walk_from_libraries();
  add_frames(Tier::library_frames, [&](std::size_t first) { graph_.walk_up_to(Tier::libraries, first); });
  add_handled_exceptions();
  graph_.walk_up_to(Tier::exceptions);
  walk_from_temporaries();
}

}  // namespace memprobe::heap
