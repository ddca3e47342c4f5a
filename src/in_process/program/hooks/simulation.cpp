// What the simulated GPU of `fit` asks of this library.

#include "in_process/program/python/first_time.h"
#include "in_process/program/runtime/bindings.h"

extern "C" void memprobe_note_event(memprobe::SimulationEvent event, const char* call) {
  using namespace memprobe::guard;
  if (program == nullptr) return;
  memprobe::SimulatedCall name{};
  set_text(name, call);
  note_first_time(program->simulation_events[static_cast<std::size_t>(event)], name);
}

extern "C" bool memprobe_redirect(const char* name, const void* function) {
  return memprobe::guard::redirect_function(name, function);
}
