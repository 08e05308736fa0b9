// The files beside a checkpoint, as readers are given them.
#include "base/bytes.h"
#include "formats/open.h"
#include "support/checks.h"

namespace tensorlift::test {
namespace {

// A folder in memory.
class Siblings : public testing::Test {
 protected:
  static std::string index_of(const std::string& shard) {
    return R"({"weight_map":{"layer0.weight":")" + shard + "\"}}";
  }

  std::shared_ptr<Source> file(const std::string& name) const {
    return files.contains(name) ? open_memory(bytes_of(files.at(name)), name) : nullptr;
  }

  ReadContext context_of(const OpenSibling* with) {
    return {manifest, file("model"), options, with};
  }

  std::string shard = write_checkpoint(arrays_of({40}));
  std::map<std::string, std::string> files = {{"model", shard},
                                              {"data", "outer"},
                                              {"sub/model", shard},
                                              {"sub/data", "inner"},
                                              {"index", index_of("./sub/model")}};
  OpenSibling opener = [this](const std::string& name) { return file(name); };
  Manifest manifest;
  OpenOptions options;
};

TEST_F(Siblings, AreOpenedByAnyReaderAndAreNullWhereAbsent) {
  EXPECT_EQ(context_of(&opener).open_sibling("./sub//data")->name(), "sub/data");
  EXPECT_FALSE(context_of(&opener).open_sibling("absent"));
  EXPECT_FALSE(context_of(nullptr).open_sibling("data"));
}

TEST_F(Siblings, OfAShardLieInItsOwnFolder) {
  const ReadContext index = context_of(&opener);
  EXPECT_EQ(index.for_shard("model", file("model")).open_sibling("data")->name(), "data");
  EXPECT_EQ(index.for_shard("sub/model", file("sub/model")).open_sibling("data")->name(),
            "sub/data");
}

TEST_F(Siblings, CannotLieOutsideTheFolder) {
  for (const char* name : {"../data", "sub/../data", "/data"}) {
    EXPECT_ERROR(context_of(&opener).open_sibling(name), refused, name, "outside");
  }
}

TEST_F(Siblings, OfAnIndexAreKeptButTheIndexIsNot) {
  const auto opened = open_manifest(file("index"), opener, options);
  ASSERT_EQ(opened->sources.size(), 1U);
  EXPECT_EQ(opened->sources[0]->name(), "sub/model");
  EXPECT_EQ(opened->name, "index");
}

TEST_F(Siblings, AnIndexNeedsThemAndIsNoShard) {
  files["outer"] = index_of("index");
  EXPECT_ERROR(open_manifest(file("index"), options), unsupported, "index: this is JSON");
  EXPECT_ERROR(open_manifest(file("outer"), opener, options), unsupported, "index: this is JSON");
}

TEST_F(Siblings, AnIndexWithTheMarkOfTarIsStillAnIndex) {
  std::string index = R"({"note":")";
  index.resize(256, ' ');
  files["index"] = index + "mustard\"," + index_of("model").substr(1);
  EXPECT_EQ(open_manifest(file("index"), opener, options)->format, Format::sharded);
}

}  // namespace
}  // namespace tensorlift::test
