#include "platform/temporary_file.h"

#include "platform/windows/file.h"
#include "source/file_source.h"

namespace tensorlift {
namespace {

class DeleteOnCloseFile final : public TemporaryFile {
 public:
  DeleteOnCloseFile(Handle file, std::string action)
      : file_(std::move(file)), action_(std::move(action)) {}

  void write_at(std::uint64_t offset, std::span<const std::byte> bytes) override {
    write_all(file_.get(), offset, bytes, action_);
  }

  std::shared_ptr<Source> into_source(std::uint64_t start, std::string name) override {
    return open_handle(std::move(file_), start, std::move(name));
  }

 private:
  Handle file_;
  std::string action_;
};

}  // namespace

std::unique_ptr<TemporaryFile> create_temporary_file(const std::filesystem::path& folder,
                                                     std::string action) {
  const std::wstring path = extended_path(folder / to_wide(temporary_name()));
  Handle file(CreateFileW(path.c_str(), GENERIC_READ | GENERIC_WRITE, kShareAll, nullptr,
                          CREATE_NEW, FILE_FLAG_OVERLAPPED | FILE_FLAG_DELETE_ON_CLOSE, nullptr));
  check_windows(file.valid(), action);
  return std::make_unique<DeleteOnCloseFile>(std::move(file), std::move(action));
}

}  // namespace tensorlift
