#include <gmock/gmock.h>

#include <random>

#include "python_image.h"

namespace memprobe::heap {
namespace {

using fuzz::ByteImage;

enum ImageSite : std::uint8_t { in_global, in_local, under_name, under_data, in_view, in_garbage, in_native_code };

/// One block for each ImageSite, and a second in the global list.
std::string image_with_every_holder(const PythonLayout& layout) {
  PythonImage image(layout);
  const Address garbage = image.list();
  image.fill_list(garbage, {garbage, image.tensor(in_garbage)});
  image.block(in_native_code);
  const Address name = image.string("loss");
  return image.script({{image.string("kept"), image.list({image.tensor(in_global), image.tensor(in_global)})},
                       {image.string("history"), image.dict({{image.again(name), image.tensor(under_name)}})},
                       {image.string("sessions"), image.dict({{image.string("ada"), image.tensor(under_data)}})},
                       {image.string("row"), image.tensor(in_view, PythonImage::kBlockBytes / 16)}},
                      {{image.string("batch"), image.tuple({image.tensor(in_local)})}}, {name});
}

Holder holder_at(const LookResult& result, ImageSite site) {
  return result.sites.contains(site) ? holder_of(result.sites.at(site).holdings).value_or(Holder()) : Holder();
}

class LookAtImage : public testing::TestWithParam<std::size_t> {
 protected:
  ByteImage image{image_with_every_holder(python_layout_in(GetParam()))};
};

INSTANTIATE_TEST_SUITE_P(EachPython, LookAtImage, testing::Range(std::size_t{0}, kPythonBuilds));

TEST_P(LookAtImage, EachBlockGetsItsPathAndItsKind) {
  const LookResult result = image.look();
  EXPECT_EQ(result.trouble, LookTrouble::none);
  EXPECT_EQ(holder_at(result, in_global).path, "kept[*]");
  EXPECT_EQ(holder_at(result, in_global).entries, 2);
  EXPECT_EQ(holder_at(result, in_local).path, "train(): batch[0]");
  EXPECT_EQ(holder_at(result, under_name).path, "history['loss']");
  EXPECT_EQ(holder_at(result, under_data).path, "sessions[*]");
  EXPECT_EQ(holder_at(result, in_view).kind, HoldingKind::view);
  EXPECT_EQ(holder_at(result, in_garbage).kind, HoldingKind::cycle);
  EXPECT_EQ(holder_at(result, in_native_code).kind, HoldingKind::native);
}

/// Each read first overwrites a word, with a pointer into the image, a small number or any bits.
class ChangingImage : public ByteImage {
 public:
  ChangingImage(const std::string& content, unsigned seed) : ByteImage(content), size_(content.size()), random_(seed) {}

  void change_a_word() const {
    const std::array<std::uint64_t, 3> words{fuzz::kImageStart + random_() % size_ / 16 * 16, random_() % 8, random_()};
    const std::size_t place = sizeof(fuzz::ImageHeader) + random_() % (size_ - sizeof(fuzz::ImageHeader)) / 8 * 8;
    std::memcpy(const_cast<char*>(&bytes[place]), &words.at(random_() % words.size()), 8);
  }

  [[nodiscard]] bool read(Address address, std::span<std::byte> into) const override {
    change_a_word();
    return ByteImage::read(address, into);
  }

 private:
  std::size_t size_;
  mutable std::mt19937_64 random_;
};

TEST_P(LookAtImage, DamageAndChangeNeverInventBytes) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    const ChangingImage changing(image_with_every_holder(python_layout_in(GetParam())), seed);
    for (unsigned count = 0; count < seed; ++count) changing.change_a_word();
    for (const auto& [site, found] : changing.look().sites) {
      std::int64_t held = 0;
      for (const Holding& holding : found.holdings) held += holding.bytes;
      EXPECT_LE(held, found.bytes) << seed;
    }
  }
}

TEST_P(LookAtImage, AWholeLookNeedsNoTableOfBlocksAndSurvivesDamageAndChange) {
  std::map<std::string, std::int64_t> mebibytes;
  for (const HeapHolder& row : image.whole_look().heap.value_or(Heap()).holders) {
    if (row.content == Content::tensors) mebibytes[row.holder.path] = row.amount.bytes >> 20;
  }
  using testing::Pair;
  EXPECT_THAT(mebibytes, testing::IsSupersetOf({Pair("kept[*]", 2), Pair("train(): batch[0]", 1), Pair("row", 1),
                                                Pair("history['loss']", 1), Pair("sessions[*]", 1)}));
  for (unsigned seed = 0; seed < 100; ++seed) {
    const ChangingImage changing(image_with_every_holder(python_layout_in(GetParam())), seed);
    for (unsigned count = 0; count < seed; ++count) changing.change_a_word();
    EXPECT_LE(changing.whole_look().heap.value_or(Heap()).live_bytes(), 2 * fuzz::kImageStart) << seed;
  }
}

/// Just before one of the reads, a dict gets a new table and its old one is wiped. Both lie far from all else.
class ImageWithMovingTable : public ByteImage {
 public:
  ImageWithMovingTable(const std::string& content, Address table_field, int reads_before)
      : ByteImage(content + std::string(3 * kDistance, 0)),
        field_(table_field - fuzz::kImageStart),
        last_place_((content.size() / kDistance + 2) * kDistance),
        reads_left_(reads_before) {
    move_table_to(last_place_ - kDistance);
  }

  [[nodiscard]] bool read(Address address, std::span<std::byte> into) const override {
    if (reads_left_-- == 0) std::memset(move_table_to(last_place_), 0, kTableBytes);
    return ByteImage::read(address, into);
  }

  [[nodiscard]] bool has_moved() const { return reads_left_ < 0; }

 private:
  static constexpr std::size_t kDistance = 32 << 10;
  static constexpr std::size_t kTableBytes = 160;

  /// Returns where it was.
  char* move_table_to(std::size_t place) const {  // NOLINT(modernize-use-nodiscard)
    char* const all = const_cast<char*>(bytes.data());
    Address table = 0;
    std::memcpy(&table, all + field_, sizeof table);
    char* const old = all + (std::exchange(table, fuzz::kImageStart + place) - fuzz::kImageStart);
    std::memcpy(all + place, old, kTableBytes);
    std::memcpy(all + field_, &table, sizeof table);
    return old;
  }

  std::size_t field_;
  std::size_t last_place_;
  mutable int reads_left_;
};

TEST_P(LookAtImage, ModulesAndGlobalsKeepTheirNamesWheneverTheirTableMoves) {
  PythonImage program(python_layout_in(GetParam()));
  program.add_module("library", {{program.string("table"), program.tensor(in_global)}});
  const Address own = program.add_module("mine", {{program.string("__file__"), program.string("/demo/mine.py")},
                                                  {program.string("kept"), program.tensor(in_global)}});
  const std::string content = program.script({});
  for (const Address dict : {ByteImage(content).request().python.modules, own}) {
    for (int reads = 0;; ++reads) {
      const ImageWithMovingTable moving(content, dict + static_cast<unsigned>(program.layout.ma_keys), reads);
      Words paths;
      for (const HeapHolder& row : moving.whole_look().heap.value_or(Heap()).holders) {
        if (row.content == Content::tensors) paths.push_back(row.holder.path);
      }
      EXPECT_THAT(paths, testing::UnorderedElementsAre("library.table", "mine.kept")) << reads;
      if (!moving.has_moved()) break;
    }
  }
}

TEST(Look, AWholeLookCountsEachDeviceByItselfAndNotMeta) {
  constexpr std::uint16_t kSecondGpu = 1 | 1 << 8;
  constexpr std::uint16_t kFirstXpu = 12;
  PythonImage image(python_layout_in(4));
  std::vector<Address> tensors;
  for (const std::uint16_t device :
       std::array<std::uint16_t, 4>{kSecondGpu, kSecondGpu, kFirstXpu, torch_layout::kMetaDevice})
    tensors.push_back(image.tensor(in_global, PythonImage::kBlockBytes, device));
  const ByteImage whole(image.script({{image.string("kept"), image.list(tensors)}}));
  std::map<std::string, std::int64_t> mebibytes;
  for (const HeapHolder& row : whole.whole_look().heap.value_or(Heap()).holders)
    mebibytes[row.device] += row.amount.bytes >> 20;
  EXPECT_EQ(mebibytes, (std::map<std::string, std::int64_t>{{"cpu", 0}, {"cuda:1", 2}, {"xpu:0", 1}}));
}

TEST(Look, AnUnknownPythonIsNamedAndNothingIsGuessed) {
  ByteImage image(image_with_every_holder(python_layout_in(0)));
  image.bytes[offsetof(PythonPlace, minor_version)] = kNewestPython + 1;
  LookResult result = image.look();
  EXPECT_THAT(std::tie(result.trouble, result.detail, result.sites),
              testing::FieldsAre(LookTrouble::unknown_layout, "Python 3.16", testing::IsEmpty()));
  image.bytes[offsetof(PythonPlace, minor_version)] = 13;
  image.bytes[offsetof(PythonPlace, is_free_threaded)] = 1;
  result = image.look();
  EXPECT_EQ(result.detail, "this build of Python 3.13");
}

TEST(Look, WhatSomethingUnseenAlsoHoldsIsNoGarbage) {
  PythonImage image(python_layout_in(4));
  const Address ring = image.list();
  image.fill_list(ring, {image.again(ring), image.tensor(in_garbage)});
  const Holder holder = holder_at(ByteImage(image.script({})).look(), in_garbage);
  EXPECT_THAT(std::tie(holder.kind, holder.path), testing::FieldsAre(HoldingKind::plain, "<list>[1]"));
}

TEST(Look, ATableOfLowAddressesIsNoObject) {
  PythonImage image(python_layout_in(4));
  const Address ring = image.list();
  const Address table = image.table_like_a_tuple_of(image.fill_list(ring, {ring, image.tensor(in_garbage)}));
  const ByteImage whole(image.script({{image.string("state"), table}}));
  EXPECT_EQ(holder_at(whole.look(), in_garbage).kind, HoldingKind::cycle);
}

TEST(Look, AWalkThatIsStoppedCallsNothingNative) {
  PythonImage image(python_layout_in(4));
  Address chain = image.tensor(in_global);
  for (int count = 0; count < 100'000; ++count) chain = image.tuple({chain});
  const ByteImage whole(image.script({{image.string("chain"), chain}}));
  EXPECT_THAT(holder_at(whole.look(), in_global).path, testing::StartsWith("chain[0][0]"));
  const LookResult stopped = look_at(whole, whole.request(), {nullptr, [](std::size_t) { return false; }});
  EXPECT_EQ(stopped.trouble, LookTrouble::no_memory);
  EXPECT_NE(holder_at(stopped, in_global).kind, HoldingKind::native);
}

}  // namespace
}  // namespace memprobe::heap
