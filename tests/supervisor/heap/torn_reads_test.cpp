#include "supervisor/heap/survey/torn_reads.h"

#include <gtest/gtest.h>

#include <functional>

#include "python_image.h"

namespace memprobe::heap {
namespace {

/// Whether `inner` is taken for another list, once the program has made that change behind the walk's back.
bool is_torn_by(const std::function<void(PythonImage&, Address outer, Address inner, Address item)>& change) {
  PythonImage program(python_layout_in(4));
  const Address item = program.string("item");
  const Address inner = program.list({item});
  const Address outer = program.list({inner});
  fuzz::ByteImage image(program.script({}));
  CachedMemory memory(image);
  PythonObjects walked(memory, image.request().python);
  memory.load_all({fuzz::kImageStart, image.bytes.size()});
  change(program, outer, inner, item);
  image.bytes = fuzz::ByteImage(program.script({})).bytes;
  return TornReads(walked).has_changed({.address = outer, .kind = ObjectKind::list}, {inner, ObjectKind::list});
}

TEST(TornReads, AListThatItsHolderDroppedOrThatHasOtherItemsIsAnother) {
  EXPECT_TRUE(is_torn_by([](PythonImage& program, Address outer, Address, Address) { program.fill_list(outer, {}); }));
  EXPECT_TRUE(is_torn_by([](PythonImage& program, Address, Address inner, Address) {
    program.fill_list(inner, {program.string("other")});
  }));
}

TEST(TornReads, AListThatHasOnlyGrownIsTheSame) {
  for (const std::size_t length : {1U, 2U, 5000U}) {
    EXPECT_FALSE(is_torn_by([=](PythonImage& program, Address, Address inner, Address item) {
      program.fill_list(inner, std::vector(length, item));
    })) << length;
  }
}

}  // namespace
}  // namespace memprobe::heap
