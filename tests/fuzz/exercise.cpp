#include "fuzz/exercise.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "api/access.h"
#include "formats/open.h"
#include "support/zip_writer.h"
#include "tensorlift/tensorlift.h"

namespace tensorlift::test {
namespace {

constexpr std::uint64_t kMaxLoadedBytes = std::uint64_t{1} << 20;
constexpr std::string_view kName = "<fuzz>";

void require(bool kept, const char* promise) {
  if (kept) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

template <class Action>
void allowing_errors(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    require(message.starts_with(kName), "an error names its file");
    require(std::ranges::none_of(message, [](unsigned char c) { return c < ' '; }),
            "an error is one printable line");
  }
}

void check_bounds(const Tensor& tensor) {
  const TensorInfo& info = tensor.info;
  require(info.shape.size() == info.strides.size(), "each dimension has a stride");
  if (!tensor.device || std::ranges::count(info.shape, 0) > 0) return;
  // Floating point cannot overflow here, and is exact at the sizes that can be in bounds.
  auto last = static_cast<double>(info.offset);
  for (std::size_t i = 0; i < info.shape.size(); ++i) {
    require(info.shape[i] > 0 && info.strides[i] >= 0, "sizes and strides are not negative");
    last += static_cast<double>(info.shape[i] - 1) * static_cast<double>(info.strides[i]);
  }
  auto width = static_cast<double>(element_bytes(info.dtype));
  if (info.dtype == DType::quint4x2) width /= 2;
  if (info.dtype == DType::quint2x4) width /= 4;
  require((last + 1) * width <= static_cast<double>(tensor.buffer.size_bytes),
          "a tensor lies inside its buffer");
}

void load(const Checkpoint& checkpoint, const LoadOptions& options) {
  allowing_errors([&] { std::ranges::for_each(checkpoint.load(options).tensors, check_bounds); });
}

std::shared_ptr<Source> source_of(std::string_view bytes, std::string_view name) {
  return open_memory(std::as_bytes(std::span(bytes)), std::string(name));
}

void use(const Checkpoint& checkpoint) {
  require(std::ranges::is_sorted(checkpoint.globals()), "globals are sorted");
  const std::vector<TensorInfo> tensors = checkpoint.tensors();
  if (checkpoint.data_bytes() > kMaxLoadedBytes) return;

  LoadOptions options{.map_location = "cpu",
                      .transfer = {.host_budget = kMinHostBudget, .threads = 1}};
  allowing_errors([&] { checkpoint.verify(options.transfer); });
  options.transfer.verify = false;
  load(checkpoint, options);
  if (tensors.empty()) return;
  options.dtype = DType::float16;
  options.keys = std::vector{tensors.back().name};
  load(checkpoint, options);
}

}  // namespace

Family family_of(std::string_view bytes) {
  if (bytes.starts_with("PK")) return Family::zip;
  if (bytes.starts_with("GGUF")) return Family::gguf;
  return bytes.size() > 8 && bytes[8] == '{' ? Family::safetensors : Family::legacy;
}

// With checksums on, hardly any mutation would get as far as the pickle.
void exercise(std::string_view bytes) {
  allowing_errors([&] { use(Checkpoint::open(source_of(bytes, kName), {.verify = false})); });
}

std::string archive_around(std::string_view pickle) {
  constexpr std::size_t kStorageBytes = 48;
  std::vector<Member> members = {{"a/data.pkl", std::string(pickle)}, {"a/version", "3\n"}};
  for (const char key : std::string_view("01234567")) {
    members.push_back({std::string("a/data/") + key, std::string(kStorageBytes, '\0')});
  }
  return write_zip(members);
}

Folder unpack(std::string_view bytes) {
  const auto take = [&bytes] {
    constexpr std::string_view kMark = "\n--8<--\n";  // As in make_seeds.py.
    const std::string_view part = bytes.substr(0, bytes.find(kMark));
    bytes.remove_prefix(std::min(bytes.size(), part.size() + kMark.size()));
    return std::string(part);
  };
  Folder folder;
  while (!bytes.empty()) {
    std::string& contents = folder[take()];
    contents = take();
  }
  return folder;
}

void exercise(const Folder& folder, const std::string& name) {
  const OpenSibling open = [&](const std::string& sibling) -> std::shared_ptr<Source> {
    const auto file = folder.find(sibling);
    if (file == folder.end()) return nullptr;
    return source_of(file->second, std::string(kName) + "/" + sibling);
  };
  if (!folder.contains(name)) return;
  for (const bool packed : {false, true}) {
    if (packed && family_of(folder.at(name)) != Family::gguf) return;
    allowing_errors([&] {
      use(CheckpointAccess::of(
          open_manifest(open(name), open, {.verify = false, .packed = packed}, true)));
    });
  }
}

}  // namespace tensorlift::test
