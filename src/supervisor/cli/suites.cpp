#include "supervisor/cli/suites.h"

namespace memprobe {
namespace {

constexpr const char* kQuick = R"(align
pin --size 1MiB
leak
topk
roialign
)";

constexpr const char* kStandard = R"(align --allocator torch --size 2,100,4KiB --alignment 64
pin --batch 'namedtuple(f32:2x3,dict(ids=i64:4,name=str),list(f32:1,i64:2))'
topk --shape 256x100000 --k 100
topk --shape 3x257 --k 5 --dtype bf16,f32,f64,i32 --layout contiguous,transposed --values random,inf
roialign --shape 1x16x50x50 --rois 200 --output-size 7x7 --dtype f32,f64,qu8
)";

constexpr const char* kDeep = R"(align --size 1..64 --alignment 8,16
topk --shape 8x64 --k 4 --sweep 2000
roialign --shape 1x3x16x16 --sweep 2000
leak --shape 16x16 --sweep 200
)";

constexpr const char* kQuickOnGpus = R"(align --size 2 --samples 100 --device cuda
pin --size 1MiB --device cuda
)";

constexpr const char* kStandardOnGpus = R"(selftest --device cuda
leak --shape 16x16 --device cuda
topk --device cuda
roialign --device cuda
)";

constexpr const char* kDeepOnGpus = R"(topk --shape 8x64 --k 4 --sweep 200 --device cuda
roialign --shape 1x3x16x16 --sweep 200 --device cuda
)";

}  // namespace

std::string suite_plan(Level level, const Words& device_types) {
  const auto up_to_level = [&](const std::string& quick, const char* standard, const char* deep) {
    return quick + (level >= Level::standard ? standard : "") + (level >= Level::deep ? deep : "");
  };
  const std::string selftest = level == Level::quick ? "selftest --quick\n" : "selftest\n";
  const std::string anywhere = selftest + up_to_level(kQuick, kStandard, kDeep);
  std::string plan = anywhere;
  for (const std::string& type : device_types) {
    plan += type == "cuda" ? up_to_level(kQuickOnGpus, kStandardOnGpus, kDeepOnGpus)
                           : replaced(anywhere, "\n", " --device " + type + "\n");
  }
  return plan;
}

}  // namespace memprobe
