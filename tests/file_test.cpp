// Real files, on any system.
#include <algorithm>
#include <cerrno>

#include "base/bytes.h"
#include "platform/path.h"
#include "sink/output_file.h"
#include "support/file_fixture.h"

namespace tensorlift::test {
namespace {

TEST_F(File, ThatIsAbsentKeepsErrno) {
  const auto error = error_of([&] { Checkpoint::open(path + ".absent"); });
  EXPECT_TRUE(is_error(error, ErrorKind::io, {path + ".absent"}));
  EXPECT_EQ(error ? error->system_code() : 0, ENOENT);
}

TEST_F(File, TruncatedAfterOpeningIsAnError) {
  const Checkpoint checkpoint = Checkpoint::open(path);
  std::filesystem::resize_file(path, 100 * kKiB);
  EXPECT_ERROR(checkpoint.load(), corrupt, path, "while open");
}

TEST_F(File, MemoryLoads) {
  EXPECT_TRUE(holds(Checkpoint::open(open_memory(std::as_bytes(std::span(bytes)))).load(), arrays));
}

TEST_F(File, AMappingIsPrivateAndOutlivesItsSource) {
  const std::shared_ptr<std::byte> mapping = open_file(path)->map();
  ASSERT_TRUE(mapping);
  EXPECT_TRUE(same_bytes({reinterpret_cast<const char*>(mapping.get()), bytes.size()}, bytes));
  std::fill_n(mapping.get(), bytes.size(), std::byte{0});
  EXPECT_TRUE(holds(Checkpoint::open(path).load(), arrays));
}

TEST_F(File, AFolderIsNeitherReadNorReplaced) {
  for (const auto& error : {error_of([&] { open_file(folder.path()); }),
                            error_of([&] { replace_file(folder.path()); })}) {
    EXPECT_EQ(error ? error->system_code() : 0, EISDIR);
  }
}

TEST_F(File, WithANewDateIsAnErrorEvenWithoutChecksums) {
  const auto checkpoint =
      Checkpoint::open(folder.write(kFileName, write_checkpoint(arrays, Layout::safetensors)));
  std::filesystem::last_write_time(path,
                                   std::filesystem::last_write_time(path) + std::chrono::hours(1));
  EXPECT_ERROR(checkpoint.load(), corrupt, path, "changed");
}

TEST_F(File, IsReplacedOnlyAtTheCommitAndUnderItsReaders) {
  const Arrays next = arrays_of({8});
  {
    const auto source = open_file(path);
    const auto guard = source->preserve();
    const auto mapping = source->map();
    const auto replacement = replace_file(path);
    replacement->write_at(0, bytes_of(write_checkpoint(next)));
    replace_file(path)->write_at(0, bytes_of("abandoned"));
    EXPECT_TRUE(holds(Checkpoint::open(path).load(), arrays));
    replacement->commit();
    EXPECT_TRUE(holds(Checkpoint::open(path).load(), next));
    EXPECT_TRUE(holds(Checkpoint::open(source).load(), arrays));
    EXPECT_TRUE(same_bytes({reinterpret_cast<const char*>(mapping.get()), bytes.size()}, bytes));
  }
  EXPECT_EQ(list_folder(folder.path()), Strings{kFileName});
}

TEST_F(File, NamesBeyondAsciiAreUtf8InIndexesAndMessages) {
  const std::string stem = "mod\u00e8le \u6a21\u578b \U0001f680";
  const auto output = folder.path() / path_from_text(stem + ".safetensors");
  const Converted converted = Checkpoint::open(path).convert(output, {.max_shard_bytes = kKiB});
  const std::string shard = stem + "-00002-of-00003.safetensors";
  ASSERT_EQ(converted.files.at(1), folder.path() / path_from_text(shard));
  EXPECT_TRUE(holds(Checkpoint::open(folder.path()).load(), arrays));
  std::filesystem::resize_file(converted.files[1], 100);
  EXPECT_ERROR(Checkpoint::open(folder.path()), corrupt, path_text(converted.files[1]));
  std::filesystem::remove(converted.files[1]);
  EXPECT_ERROR(Checkpoint::open(folder.path()), corrupt, shard, "missing");
}

}  // namespace
}  // namespace tensorlift::test
