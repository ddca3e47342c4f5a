#include "supervisor/program/looks/block_names.h"

#include "supervisor/program/looks/quick_look.h"
#include "supervisor/verdict/holders/holders.h"

namespace memprobe {

struct BlockName {
  std::string variable;
  std::string dtype;
  std::vector<std::int64_t> shape;
};

MEMPROBE_MEMBERS(BlockName, variable, dtype, shape)

void name_block(heap::Extent block, const PythonPlace& python, const OwnPackages& own_packages, ProgramPlace& place) {
  constexpr std::size_t kMostObjectsForName = 300'000;
  const BlockName name = quick_look(place.pid, [&](const heap::MemoryImage& image) {
    heap::HeapWalk walk(image, {.python = python, .blocks = {{block, true}}, .own_packages = own_packages},
                        [](std::size_t objects) { return objects < kMostObjectsForName; });
    walk.walk_from_variables();
    walk.finish();
    const std::uint32_t user = walk.held_blocks()[0].user;
    if (user == heap::kNoObject) return BlockName();
    const HolderPath path = walk.path_to(user);
    // An argument of a library's function has no name that the user knows.
    const bool has_name =
        !path.empty() && path[0].kind != StepKind::nameless && (!path[0].is_of_library_call || path.size() > 2);
    const Elements elements = walk.elements_of(user);
    return BlockName{has_name ? typed_path(path) : "", elements.dtype, elements.shape};
  });
  place.variable = name.variable;
  place.elements = {name.dtype, name.shape};
}

}  // namespace memprobe
