#pragma once

#include "memprobe/finding.h"
#include "memprobe/python_place.h"
#include "supervisor/heap/walk.h"

namespace memprobe {

/// Gives the place the variable that leads to the tensor or the array on a block, and its dtype and shape.
void name_block(heap::Extent block, const PythonPlace& python, const OwnPackages& own_packages, ProgramPlace& place);

}  // namespace memprobe
