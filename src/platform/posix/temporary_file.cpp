#include "platform/temporary_file.h"

#include <cerrno>
#include <cstdlib>

#include "platform/posix/descriptor.h"

namespace tensorlift {
namespace {

class UnlinkedFile final : public TemporaryFile {
 public:
  UnlinkedFile(Descriptor file, std::string action)
      : file_(std::move(file)), action_(std::move(action)) {}

  void write_at(std::uint64_t offset, std::span<const std::byte> bytes) override {
    write_all(file_, offset, bytes, action_);
  }

  std::shared_ptr<Source> into_source(std::uint64_t start, std::string name) override {
    return open_descriptor(file_.number(), start, std::move(name));
  }

 private:
  Descriptor file_;
  std::string action_;
};

}  // namespace

std::unique_ptr<TemporaryFile> create_temporary_file(const std::filesystem::path& folder,
                                                     std::string action) {
  std::string path = folder / "tensorlift-XXXXXX";
  Descriptor file(mkostemp(path.data(), O_CLOEXEC));
  if (!file.valid()) fail_system(errno, action);
  unlink(path.c_str());
  return std::make_unique<UnlinkedFile>(std::move(file), std::move(action));
}

}  // namespace tensorlift
