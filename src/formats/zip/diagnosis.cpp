#include "formats/zip/diagnosis.h"

#include <algorithm>

#include "formats/diagnosis.h"
#include "source/cursor.h"

namespace tensorlift {
namespace {

// The names in the last two local headers, the last first. torch's headers hold no sizes, so they
// can only be searched for; the search gives up in time to keep the error quick.
std::vector<std::string> last_record_names(const Source& source) {
  constexpr std::uint64_t kStepBytes = std::uint64_t{1} << 20;
  constexpr std::uint64_t kOverlapBytes = 1024;
  const int max_steps = source.is_sequential() ? 1 : 256;
  std::vector<std::string> names;
  std::uint64_t end = source.size();
  for (int step = 0; step < max_steps && end > 0 && names.size() < 2; ++step) {
    const std::uint64_t begin = end - std::min(end, kStepBytes);
    const std::string bytes =
        read_range(source, begin, std::min(end + kOverlapBytes, source.size()) - begin, "the file");
    std::vector<std::string> found;
    for (std::size_t at = bytes.find(kZipSignature); at < end - begin;
         at = bytes.find(kZipSignature, at + 1)) {
      if (bytes.size() - at < kZipLocalHeaderBytes) break;
      const std::size_t name_bytes = field<std::uint16_t>(bytes, at + 26);
      const bool plausible = (field<std::uint16_t>(bytes, at + 8) | 8) == 8;  // Stored, deflated.
      if (plausible && name_bytes < kOverlapBytes / 2) {
        found.push_back(bytes.substr(at + kZipLocalHeaderBytes, name_bytes));
      }
    }
    names.insert(names.end(), found.rbegin(), found.rend());
    end = begin;
  }
  return names;
}

}  // namespace

void diagnose_cut_zip(const Source& source) {
  const std::vector<std::string> names = last_record_names(source);
  corrupt(
      "truncated: the zip archive has no directory at the end of its {} bytes{}{}; download or "
      "copy the file again",
      source.size(),
      is_all_zero(read_tail(source, 64)) ? " (they end in zeros, as an incomplete download does)"
                                         : "",
      names.size() > 1 ? "; the last complete record is " + quote(names[1]) : "");
}

void diagnose_foreign_zip(const ZipArchive& archive) {
  std::vector<std::string> names;
  std::vector<std::string> checkpoints;
  for (const ZipMember& member : archive.members()) {
    if (member.key.ends_with("/model.json") &&
        archive.find(std::string(member.key.substr(0, member.key.size() - 10)) + "version") !=
            nullptr) {
      fail(ErrorKind::unsupported,
           "this is a TorchScript archive of torch 1.1 or older, which torch no longer reads");
    }
    if (member.key.starts_with("__macosx/") || member.key.ends_with('/')) continue;
    names.emplace_back(member.name);
    if (has_checkpoint_suffix(member.key)) checkpoints.emplace_back(member.name);
  }
  const auto is_array = [](const std::string& name) { return name.ends_with(".npy"); };
  if (!names.empty() && std::ranges::all_of(names, is_array)) {
    fail(ErrorKind::unsupported, "this is a NumPy .npz archive; read it with numpy.load");
  }
  if (!checkpoints.empty()) {
    fail(ErrorKind::unsupported, "this is a zip archive around a checkpoint; unzip it and load {}",
         quote_list(checkpoints));
  }
  corrupt("this zip archive is not a checkpoint: data.pkl is missing from its records, {}",
          quote_list(names));
}

}  // namespace tensorlift
