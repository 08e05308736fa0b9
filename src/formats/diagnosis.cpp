#include "formats/diagnosis.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "source/cursor.h"

namespace tensorlift {
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::string_view magic;
  std::string_view verdict;
};

constexpr auto kSignatures = std::to_array<Signature>({
    {"\x1f\x8b", "this is gzip data; decompress it with gunzip, or pass gzip.open(path)"},
    {"BZh", "this is bzip2 data; decompress it first"},
    {"\xfd\x37zXZ", "this is xz data; decompress it first"},
    {"\x28\xb5\x2f\xfd", "this is Zstandard data; decompress it first"},
    {"7z\xbc\xaf", "this is a 7-Zip archive; extract the checkpoint from it"},
    {"Rar!", "this is a RAR archive; extract the checkpoint from it"},
    {"PK\5\6", "this is an empty zip archive"},
    {"lmgg", "this is a GGML model, which GGUF has replaced"},
    {"tjgg", "this is a GGML model, which GGUF has replaced"},
    {"\x89HDF", "this is an HDF5 file, not a PyTorch checkpoint"},
    {"\x93NUMPY", "this is a NumPy array; read it with numpy.load"},
    {"\xff\xfe{\0"sv, "this is JSON in UTF-16; a shard index must be saved as UTF-8"},
});

[[noreturn]] void diagnose_lfs_pointer(std::string_view lines) {
  std::string size;
  while (!lines.empty()) {
    std::string_view line = trim(take_until(lines, '\n'));
    if (take_until(line, ' ') != "size") continue;
    if (const auto bytes = parse_number<std::uint64_t>(line))
      size = fmt::format(" {} bytes of", *bytes);
  }
  corrupt("this is a Git LFS pointer, not the{} weights that it stands for; run `git lfs pull`",
          size);
}

bool is_web_page(std::string_view head) {
  const std::string text = lowercase(head);
  return std::ranges::any_of(std::array{"<!doctype", "<html", "<head", "<body", "<?xml"},
                             [&](std::string_view tag) { return contains(text, tag); });
}

// It starts with the field of its IR version, then those of its producer, its domain or its graph.
bool is_onnx(std::string_view head) {
  return head.size() > 3 && head[0] == '\x08' && head[1] >= 1 && head[1] < 32 &&
         contains("\x12\x1a\x22\x28\x32\x3a", head.substr(2, 1));
}

bool is_pickle(const Source& source, std::string_view head) {
  if (head.size() > 1 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5) return true;
  return contains("(]}c", head.substr(0, 1)) && read_tail(source, 1) == ".";
}

}  // namespace

void diagnose_unknown(const Source& source, std::string_view head) {
  if (head.empty()) corrupt("the file is empty; download or copy it again");
  for (const Signature& signature : kSignatures) {
    if (head.starts_with(signature.magic)) fail(ErrorKind::unsupported, "{}", signature.verdict);
  }
  if (contains(head.substr(0, 64), "version https://git-lfs")) diagnose_lfs_pointer(head);
  if (is_web_page(head)) {
    corrupt("this is a web page (HTML or XML), not a checkpoint: the download failed");
  }
  if (is_onnx(head)) {
    fail(ErrorKind::unsupported,
         "this is an ONNX model, not a PyTorch checkpoint; onnx.load reads it");
  }
  constexpr std::size_t kShortestCheckpointBytes = 24;
  const bool is_short = head.size() < kShortestCheckpointBytes;
  if (is_pickle(source, head) && (!is_short || head.ends_with('.'))) {
    fail(
        ErrorKind::unsupported,
        "this is a plain pickle, not written by torch.save; if you trust it, pickle.load reads it");
  }
  if (is_short) {
    corrupt("truncated, or not a checkpoint: only {} bytes are present: {}", head.size(),
            quote(head));
  }
  if (is_all_zero(head)) {
    corrupt("incomplete: the file starts with zeros, as an unfinished download does");
  }
  corrupt("this is not a PyTorch or safetensors checkpoint: it starts with {}",
          quote(head.substr(0, 32)));
}

bool is_distributed_piece(std::string_view name) {
  return name.ends_with(".distcp");
}

bool has_checkpoint_suffix(std::string_view name) {
  return std::ranges::any_of(std::array{".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".pth.tar"},
                             [&](std::string_view suffix) { return name.ends_with(suffix); });
}

bool is_all_zero(std::string_view bytes) {
  return bytes.find_first_not_of('\0') == std::string_view::npos;
}

std::string read_tail(const Source& source, std::uint64_t size_bytes) {
  size_bytes = std::min(size_bytes, source.size());
  return read_range(source, source.size() - size_bytes, size_bytes, "the file");
}

}  // namespace tensorlift
