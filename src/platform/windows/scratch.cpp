#include "platform/scratch.h"

#include <atomic>

#include "base/fail.h"
#include "platform/path.h"
#include "platform/windows/win32.h"
#include "source/file_source.h"

namespace tensorlift {
namespace {

std::atomic<std::size_t> scratch_views = 0;

std::string scratch_action(std::uint64_t size_bytes) {
  return fmt::format("cannot keep {} bytes in a temporary file in {} (set TMPDIR)", size_bytes,
                     printable(path_text(temporary_folder())));
}

// The view keeps its file, and the section has claimed all its room on disk.
class ScratchView final : public Scratch {
 public:
  ScratchView(HANDLE file, std::uint64_t size_bytes) : size_bytes_(size_bytes) {
    const std::string action = scratch_action(size_bytes);
    const std::uint64_t mapped_bytes = size_bytes + 1;  // A section cannot be empty.
    const Handle section(CreateFileMappingW(file, nullptr, PAGE_READWRITE,
                                            static_cast<DWORD>(mapped_bytes >> 32),
                                            static_cast<DWORD>(mapped_bytes), nullptr));
    check_windows(section.valid(), action);
    data_ = MapViewOfFile(section.get(), FILE_MAP_WRITE, 0, 0, 0);
    check_windows(data_ != nullptr, action);
    ++scratch_views;
  }

  ~ScratchView() override {
    UnmapViewOfFile(data_);
    --scratch_views;
  }

  std::span<std::byte> bytes() const override {
    return {static_cast<std::byte*>(data_), size_bytes_};
  }

  void reserve(std::uint64_t /*offset*/, std::uint64_t /*size_bytes*/) override {}

  void detach() override {}

  bool is_detached() const override { return false; }

 private:
  std::size_t size_bytes_;
  void* data_ = nullptr;
};

}  // namespace

std::shared_ptr<Scratch> allocate_scratch(std::uint64_t size_bytes) {
  const std::string action = scratch_action(size_bytes);
  const std::wstring path = extended_path(temporary_folder() / to_wide(temporary_name()));
  const Handle file(CreateFileW(path.c_str(), GENERIC_READ | GENERIC_WRITE, FILE_SHARE_DELETE,
                                nullptr, CREATE_NEW,
                                FILE_ATTRIBUTE_TEMPORARY | FILE_FLAG_DELETE_ON_CLOSE, nullptr));
  check_windows(file.valid(), action);
  return std::make_shared<ScratchView>(file.get(), size_bytes);
}

std::shared_ptr<Scratch> map_scratch(int descriptor, std::uint64_t size_bytes) {
  return std::make_shared<ScratchView>(LongToHandle(descriptor), size_bytes);
}

std::size_t scratch_count() {
  return scratch_views;
}

}  // namespace tensorlift
