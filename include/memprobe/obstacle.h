#pragma once

#include <string>

namespace memprobe {

/// What kept a case from being checked. `status_for` decides whether that makes it a `skip` or an `error`.
enum class Obstacle {
  failed,           ///< memprobe or its worker could not do its part
  no_torch,         ///< no LibTorch or no torchvision is installed
  unsuited_torch,   ///< `--torch` names no LibTorch, or one without the Python that the case needs
  broken_torch,     ///< one is installed, but it does not start or load
  no_gpu,           ///< there is no driver, no such device, or no CUDA in this LibTorch or this memprobe
  misuse,           ///< the case's options make no sense together
  not_applicable,   ///< the case means nothing for this device or allocator
  unsupported,      ///< this build or driver refuses input that is known to be valid
  cannot_call,      ///< LibTorch cannot make an argument, or lacks the operator or its kernel
  not_on_device,    ///< a back end lacks what the case needs: a kernel, a dtype, a layout or pinned memory
  over_budget,      ///< the case needs more memory or time than it is allowed
  busy_machine,     ///< the process was starved, stopped, killed from outside or refused a thread
  interrupted,      ///< a signal from outside ended the user's program
  not_watched,      ///< no process of the user's program loaded LibTorch under the guard heap
  too_short,        ///< that program did too little for a verdict on its growth
  detector_failed,  ///< the detector did not start, or missed the fault that was planted to prove it
  not_repeatable,   ///< a fault showed after other cases, but not when the case ran alone
  borderline,       ///< a job comes so near to a simulated card's limit that the error of the simulation decides
  not_simulated,    ///< it needs something that the simulated GPU lacks
};

/// An obstacle, and what to tell the user about it.
struct Trouble {
  Obstacle obstacle = Obstacle::failed;
  std::string reason;
};

}  // namespace memprobe
