// Streams that are copied to a temporary file.
#include "source/spool.h"

#include <algorithm>
#include <cerrno>

#include "base/bytes.h"
#include "platform/path.h"
#include "support/file_fixture.h"
#include "support/variable.h"

namespace tensorlift::test {
namespace {

// Gives `text` a little at a time.
auto stream_of(std::string_view text) {
  return [rest = bytes_of(text)](std::span<std::byte> out) mutable {
    const std::size_t count = std::min({rest.size(), out.size(), std::size_t{5000}});
    std::ranges::copy(rest.first(count), out.begin());
    rest = rest.subspan(count);
    return count;
  };
}

TEST_F(File, ASpooledStreamLoadsAndLeavesNothingBehind) {
  const Variable chosen("TMPDIR", path_text(folder.path()));
  EXPECT_EQ(spool(stream_of(""), "stream")->name(), "stream");
  EXPECT_TRUE(holds(Checkpoint::open(spool(stream_of(bytes), "stream")).load(), arrays));
  EXPECT_TRUE(holds(Checkpoint::open(spool(stream_of("abc" + bytes), "stream", 3)).load(), arrays));
  EXPECT_EQ(list_folder(folder.path()), Strings{kFileName});
}

TEST_F(File, AStreamsOwnErrorsPassThroughTheSpool) {
  const auto broken = [](std::span<std::byte>) -> std::size_t { throw Error(ErrorKind::io, "no"); };
  const auto error = error_of([&] { spool(broken, "stream"); });
  EXPECT_STREQ(error ? error->what() : "", "no");
}

TEST_F(File, AnAbsentTemporaryFolderIsNamed) {
  const std::string absent = path_text(folder.path() / "absent");
  const Variable chosen("TMPDIR", absent);
  const auto error = error_of([&] { spool(stream_of(bytes), "stream"); });
  EXPECT_TRUE(is_error(error, ErrorKind::io, {"stream: ", absent}));
  EXPECT_EQ(error ? error->system_code() : 0, ENOENT);
}

TEST_F(File, AnEmptyTmpdirIsIgnored) {
  const Variable chosen("TMPDIR", "");
  EXPECT_EQ(kind_of(temporary_folder()), PathKind::folder);
  EXPECT_TRUE(temporary_folder().has_filename());
}

TEST_F(File, IsNoPipeAndNorIsAFolderOrNothing) {
  for (const std::string& name :
       {path, path_text(folder.path()), path + ".absent", std::string()}) {
    EXPECT_FALSE(is_pipe(path_from_text(name))) << name;
  }
}

}  // namespace
}  // namespace tensorlift::test
