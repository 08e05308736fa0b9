#include "source/spool.h"

#include <vector>

#include "base/fail.h"
#include "platform/path.h"
#include "platform/temporary_file.h"

namespace tensorlift {

std::shared_ptr<Source> spool(const std::function<std::size_t(std::span<std::byte>)>& read,
                              std::string name, std::uint64_t start) {
  const std::unique_ptr<TemporaryFile> file = naming_file(name, [] {
    const std::filesystem::path folder = temporary_folder();
    return create_temporary_file(
        folder, "cannot copy the pipe to a file in " + printable_path(path_text(folder)));
  });
  std::vector<std::byte> buffer(std::size_t{64} << 10);
  std::uint64_t offset = 0;
  while (const std::size_t count = read(buffer)) {
    naming_file(name, [&] { file->write_at(offset, std::span(buffer).first(count)); });
    offset += count;
  }
  const std::string label = name;
  return naming_file(label, [&] { return file->into_source(start, std::move(name)); });
}

}  // namespace tensorlift
