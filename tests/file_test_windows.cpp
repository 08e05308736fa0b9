// Windows' paths, handles, pipes and sharing rules.
#include <cerrno>
#include <fstream>
#include <thread>

#include "base/bytes.h"
#include "platform/library.h"
#include "platform/path.h"
#include "platform/threads.h"
#include "platform/windows/win32.h"
#include "sink/output_file.h"
#include "support/file_fixture.h"
#include "support/process.h"

namespace tensorlift::test {
namespace {

namespace fs = std::filesystem;

Handle open_native(const fs::path& path, DWORD access, DWORD sharing = kShareAll) {
  return Handle(CreateFileW(path.c_str(), access, sharing, nullptr, OPEN_EXISTING, 0, nullptr));
}

void write_native(const Handle& file, std::string_view bytes) {
  DWORD count = 0;
  EXPECT_TRUE(
      WriteFile(file.get(), bytes.data(), static_cast<DWORD>(bytes.size()), &count, nullptr));
}

int errno_of(const std::function<void()>& action) {
  const auto error = error_of(action);
  return error ? error->system_code() : 0;
}

TEST(WindowsPaths, TakeTheExtendedForm) {
  EXPECT_EQ(extended_path("C:/a/./b/../c.pt"), LR"(\\?\C:\a\c.pt)");
  EXPECT_EQ(extended_path("//host/share/m.pt"), LR"(\\?\UNC\host\share\m.pt)");
  EXPECT_EQ(extended_path(R"(\\?\C:\kept.)"), LR"(\\?\C:\kept.)");
  EXPECT_EQ(extended_path(R"(\\.\pipe\p)"), LR"(\\.\pipe\p)");
  EXPECT_EQ(extended_path("m.pt"), extended_path(fs::current_path() / "m.pt"));
}

TEST(WindowsPaths, AreUtf8AsText) {
  EXPECT_EQ(path_text(L"\u6a21\U0001f680"), "\xe6\xa8\xa1\xf0\x9f\x9a\x80");
  EXPECT_EQ(path_from_text("\xe6\xa8\xa1\xf0\x9f\x9a\x80").native(), L"\u6a21\U0001f680");
}

TEST_F(File, APathOfOver260CharactersServesEveryCommand) {
  std::vector<fs::path> levels{folder.path()};
  for (int i = 0; i < 4; ++i) {
    levels.push_back(levels.back() / (std::wstring(70, L'd') + L"\u6a21\u578b"));
    ASSERT_TRUE(CreateDirectoryW(extended_path(levels.back()).c_str(), nullptr));
  }
  const fs::path deep = levels.back();
  const std::string output = '"' + path_text(deep / "m.safetensors") + '"';
  EXPECT_EQ(run_cli(folder.path(), "convert model.pt --max-shard-size 1KB " + output, ""), 0);
  EXPECT_TRUE(holds(Checkpoint::open(deep).load(), arrays));
  EXPECT_EQ(run_cli(folder.path(), "verify \"" + path_text(deep) + '"', ""), 0);

  // The standard library cannot reach these.
  for (const std::string& name : list_folder(deep)) {
    EXPECT_TRUE(DeleteFileW(extended_path(deep / name).c_str()));
  }
  for (; levels.size() > 1; levels.pop_back()) {
    EXPECT_TRUE(RemoveDirectoryW(extended_path(levels.back()).c_str()));
  }
}

TEST_F(File, AnIndexCannotLeaveItsFolderByAWindowsPath) {
  for (const std::string shard : {R"(..\\m)", R"(C:m)", R"(\\m)", R"(C:\\m)"}) {
    const std::string index = folder.write("index", R"({"weight_map":{"w":")" + shard + "\"}}");
    EXPECT_ERROR(Checkpoint::open(index), refused, "outside") << shard;
  }
}

TEST_F(File, WindowsErrorsBecomeErrnoValues) {
  EXPECT_EQ(errno_of([&] { open_file(folder.path() / "absent" / kFileName); }), ENOENT);
  EXPECT_EQ(errno_of([&] { replace_file(folder.path() / "absent" / kFileName); }), ENOENT);
  EXPECT_EQ(errno_of([&] { open_descriptor(0, 0, "null"); }), EBADF);
  EXPECT_ERROR(open_file("NUL"), unsupported, "device");
  const Handle exclusive = open_native(path, GENERIC_READ, 0);
  EXPECT_EQ(errno_of([&] { open_file(path); }), EACCES);
}

TEST_F(File, ThatIsReadOnlyIsNotReplaced) {
  ASSERT_TRUE(SetFileAttributesW(fs::path(path).c_str(), FILE_ATTRIBUTE_READONLY));
  EXPECT_EQ(errno_of([&] { replace_file(path); }), EACCES);
  SetFileAttributesW(fs::path(path).c_str(), FILE_ATTRIBUTE_NORMAL);
}

TEST_F(File, ThatAnotherProgramHoldsSurvivesAFailedReplacement) {
  {
    const Handle theirs = open_native(path, GENERIC_READ, FILE_SHARE_READ);
    const auto replacement = replace_file(path);
    replacement->write_at(0, bytes_of("other bytes"));
    EXPECT_EQ(errno_of([&] { replacement->commit(); }), EACCES);
  }
  EXPECT_EQ(list_folder(folder.path()), Strings{kFileName});
  EXPECT_TRUE(holds(Checkpoint::open(path).load(), arrays));
}

TEST_F(File, IsClosedWithItsCheckpointAndAtItsCommit) {
  const Weights weights = Checkpoint::open(path).load();
  EXPECT_TRUE(open_native(path, GENERIC_WRITE, 0).valid());
  const auto replacement = replace_file(path);
  replacement->commit();
  EXPECT_TRUE(open_native(path, GENERIC_WRITE, 0).valid());
  EXPECT_TRUE(holds(weights, arrays));
}

TEST_F(File, WritersAreRefusedWhileItIsPreservedOrMapped) {
  const auto source = open_file(path);
  for (const bool mapped : {false, true}) {
    std::shared_ptr<void> guard = mapped ? source->map() : source->preserve();
    ASSERT_TRUE(guard);
    EXPECT_FALSE(open_native(path, GENERIC_WRITE).valid());
    guard.reset();
    EXPECT_TRUE(open_native(path, GENERIC_WRITE).valid());
  }
  const Handle writer = open_native(path, GENERIC_WRITE);
  EXPECT_FALSE(source->preserve());
}

TEST_F(File, OnlyWhatMayBeWrittenIsMappedCopyOnWrite) {
  const std::string contents(300'000, 'x');
  const auto source = open_file(folder.write("large", contents + "the end"));
  for (const bool is_writable : {false, true}) {
    const auto part = source->map_part(contents.size(), 7, is_writable);
    ASSERT_TRUE(part);
    EXPECT_EQ(std::string_view(reinterpret_cast<const char*>(part.get()), 7), "the end");
    MEMORY_BASIC_INFORMATION view{};
    ASSERT_NE(VirtualQuery(part.get(), &view, sizeof view), 0U);
    EXPECT_EQ(view.AllocationProtect, DWORD(is_writable ? PAGE_WRITECOPY : PAGE_READONLY));
    EXPECT_LT(part.get() - static_cast<std::byte*>(view.AllocationBase), 65'536);
  }
}

TEST_F(File, AHandleIsReadFromAnOffsetAndLeftWhereItWas) {
  Handle file = open_native(folder.write("padded", "padding" + bytes), GENERIC_READ);
  SetFilePointer(file.get(), 3, nullptr, FILE_BEGIN);
  const auto checkpoint = Checkpoint::open(open_descriptor(HandleToLong(file.get()), 7, "padded"));
  EXPECT_EQ(SetFilePointer(file.get(), 0, nullptr, FILE_CURRENT), 3U);
  file = Handle();
  EXPECT_TRUE(holds(checkpoint.load(), arrays));
}

TEST_F(File, AHandleIsWrittenOnlyIfItAllowsThat) {
  const Handle reader = open_native(path, GENERIC_READ);
  EXPECT_EQ(errno_of([&] { write_descriptor(HandleToLong(reader.get()), "m"); }), EACCES);
  const Handle writer = open_native(folder.write("empty", ""), GENERIC_READ | GENERIC_WRITE);
  const auto output = write_descriptor(HandleToLong(writer.get()), "empty");
  output->write_at(0, bytes_of(bytes));
  EXPECT_EQ(SetFilePointer(writer.get(), 0, nullptr, FILE_CURRENT), 0U);
  EXPECT_TRUE(holds(Checkpoint::open(output->read_back()).load(), arrays));
}

TEST_F(File, ANamedPipeLoads) {
  const std::wstring name = LR"(\\.\pipe\)" + folder.path().filename().native();
  for (const DWORD mode : {DWORD{PIPE_TYPE_BYTE}, DWORD{PIPE_TYPE_MESSAGE}}) {
    Handle pipe(CreateNamedPipeW(name.c_str(), PIPE_ACCESS_OUTBOUND, mode, 1, 0, 0, 0, nullptr));
    ASSERT_TRUE(pipe.valid());
    const std::jthread writer([&, owned = std::move(pipe)] {
      ConnectNamedPipe(owned.get(), nullptr);
      write_native(owned, "");
      write_native(owned, bytes);
    });
    EXPECT_TRUE(holds(Checkpoint::open(fs::path(name)).load(), arrays));
  }
}

TEST_F(File, APipeIsKnownWithoutConnectingToIt) {
  const std::wstring name = LR"(\\.\pipe\)" + folder.path().filename().native();
  EXPECT_FALSE(is_pipe(name));
  const Handle pipe(CreateNamedPipeW(name.c_str(), PIPE_ACCESS_OUTBOUND, 0, 1, 0, 0, 0, nullptr));
  EXPECT_TRUE(is_pipe(name));
  const Handle only_client(
      CreateFileW(name.c_str(), GENERIC_READ, 0, nullptr, OPEN_EXISTING, 0, nullptr));
  EXPECT_TRUE(only_client.valid());
  EXPECT_TRUE(is_pipe(name));
}

TEST_F(File, AnAnonymousPipeLoads) {
  HANDLE from = nullptr;
  HANDLE to = nullptr;
  ASSERT_TRUE(CreatePipe(&from, &to, nullptr, 0));
  const std::jthread writer([&] { write_native(Handle(to), bytes); });
  const Handle reader(from);
  EXPECT_TRUE(holds(Checkpoint::open(open_descriptor(HandleToLong(from), 0, "p")).load(), arrays));
}

TEST(Windows, ThreadsFollowTheAffinityMask) {
  DWORD_PTR mask = 0;
  DWORD_PTR all = 0;
  ASSERT_TRUE(GetProcessAffinityMask(GetCurrentProcess(), &mask, &all));
  ASSERT_TRUE(SetProcessAffinityMask(GetCurrentProcess(), mask & ~(mask - 1)));
  EXPECT_EQ(usable_cpus(), 1U);
  ASSERT_TRUE(SetProcessAffinityMask(GetCurrentProcess(), mask));
  EXPECT_GE(usable_cpus(), static_cast<unsigned>(std::popcount(mask)));
}

TEST(Windows, AnAbsentLibraryOrSymbolIsNamed) {
  EXPECT_ERROR(SharedLibrary("absent.dll"), unavailable, "absent.dll", "Windows error 126");
  EXPECT_ERROR(SharedLibrary("kernel32.dll").symbol("absent"), unavailable, "lacks absent");
}

}  // namespace
}  // namespace tensorlift::test
