#include "support/fixtures.h"

#include <charconv>
#include <cstring>
#include <map>
#include <numeric>
#include <random>

#include "support/pickle_writer.h"

namespace tensorlift::test {
namespace {

struct Spelling {
  std::string storage_class;
  std::string safetensors_code;
};

Spelling spelling_of(DType dtype) {
  static const std::map<DType, Spelling> kSpellings = {
      {DType::float64, {"DoubleStorage", "F64"}},
      {DType::float32, {"FloatStorage", "F32"}},
      {DType::float16, {"HalfStorage", "F16"}},
      {DType::bfloat16, {"BFloat16Storage", "BF16"}},
      {DType::float8_e4m3fn, {"", "F8_E4M3"}},
      {DType::float8_e5m2, {"", "F8_E5M2"}},
      {DType::complex64, {"ComplexFloatStorage", "C64"}},
      {DType::int64, {"LongStorage", "I64"}},
      {DType::uint8, {"ByteStorage", "U8"}},
  };
  return kSpellings.at(dtype);
}

std::uint64_t count_of(const Array& array) {
  return array.data.size() / element_bytes(array.dtype);
}

std::string state_dict(const Arrays& arrays, const std::string& view) {
  pickled::Entries entries;
  for (const Array& array : arrays) {
    const std::string storage =
        pickled::storage(spelling_of(array.dtype).storage_class, std::to_string(entries.size()),
                         count_of(array), array.device, view);
    entries.emplace_back(array.name, pickled::tensor(storage, 0, {count_of(array)}, {1}));
  }
  return pickled::dict(entries);
}

std::string safetensors_of(const Arrays& arrays) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const Array& array : arrays) {
    header += ",\"" + array.name + R"(":{"dtype":")" + spelling_of(array.dtype).safetensors_code +
              R"(","shape":[)" + std::to_string(count_of(array)) + R"(],"data_offsets":[)" +
              std::to_string(data.size()) + ",";
    data += array.data;
    header += std::to_string(data.size()) + "]}";
  }
  return write_safetensors(header + "}", data);
}

std::string tar_member(const std::string& name, std::string data) {
  constexpr std::size_t kBlockBytes = 512;
  std::string header = name;
  header.resize(kBlockBytes);
  std::to_chars(&header[124], &header[135], data.size(), 8);
  header.replace(148, 9, "        0");  // The checksum counts as spaces. Then the type: a file.
  header.replace(257, 5, "ustar");
  const int checksum = std::accumulate(header.begin(), header.end(), 0);
  std::to_chars(&header[148], &header[155], checksum, 8);
  data.resize((data.size() + kBlockBytes - 1) / kBlockBytes * kBlockBytes);
  return header + data;
}

}  // namespace

std::string noise(std::size_t size_bytes, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::string bytes(size_bytes + sizeof seed, '\0');
  for (std::size_t at = 0; at < size_bytes; at += sizeof seed) {
    const std::uint64_t word = random();
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  bytes.resize(size_bytes);
  return bytes;
}

Arrays arrays_of(const std::vector<std::size_t>& sizes_bytes) {
  Arrays arrays;
  for (const std::size_t size : sizes_bytes) {
    const std::size_t index = arrays.size();
    arrays.push_back({"layer" + std::to_string(index) + ".weight", noise(size, index)});
  }
  return arrays;
}

std::ostream& operator<<(std::ostream& out, Layout layout) {
  constexpr std::array kNames = {"zip", "zip64", "unaligned", "deflated", "legacy", "safetensors"};
  return out << kNames.at(static_cast<std::size_t>(layout));
}

std::string write_checkpoint(const Arrays& arrays, Layout layout) {
  if (layout == Layout::safetensors) return safetensors_of(arrays);
  if (layout == Layout::legacy) return write_legacy(state_dict(arrays, "N"), arrays);
  return write_zip(torch_members(arrays), {.deflate = layout == Layout::deflated,
                                           .zip64 = layout == Layout::zip64,
                                           .aligned = layout != Layout::unaligned});
}

std::vector<Member> torch_members(const std::string& value,
                                  const std::vector<std::string>& storages) {
  std::vector<Member> members = {{"archive/data.pkl", pickled::whole(value)}};
  for (std::size_t key = 0; key < storages.size(); ++key) {
    members.push_back({"archive/data/" + std::to_string(key), storages[key]});
  }
  members.push_back({"archive/version", "3\n"});
  return members;
}

std::vector<Member> torch_members(const Arrays& arrays) {
  std::vector<std::string> storages;
  storages.reserve(arrays.size());
  for (const Array& array : arrays) storages.push_back(array.data);
  return torch_members(state_dict(arrays, ""), storages);
}

std::string write_legacy(const std::string& value, const Arrays& storages) {
  using pickled::whole;
  std::vector<std::string> keys;
  std::string data;
  for (const Array& storage : storages) {
    keys.push_back(pickled::text(std::to_string(keys.size())));
    data += little_endian(count_of(storage), 8) + storage.data;
  }
  const std::string magic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  return whole(magic) + whole("M" + little_endian(1001, 2)) + whole("}") + whole(value) +
         whole(pickled::list(keys)) + data;
}

std::string write_tar(const Arrays& arrays) {
  using namespace pickled;
  std::string storages = whole(integer(arrays.size()));
  std::string tensors = storages;
  Entries entries;
  for (const Array& array : arrays) {
    const std::uint64_t key = 2 * entries.size();
    const std::string count = little_endian(count_of(array), 8);
    const std::string type = global("torch", spelling_of(array.dtype).storage_class);
    storages += whole(tuple({integer(key), text(array.device), type})) + count + array.data;
    // The rank, the size, the stride and the offset follow.
    tensors += whole(tuple({integer(key + 1), integer(key), type})) + little_endian(1, 8) + count +
               little_endian(1, 8) + little_endian(0, 8);
    entries.emplace_back(array.name, text(std::to_string(key + 1)) + "Q");
  }
  return tar_member("pickle", whole(dict(entries))) + tar_member("tensors", tensors) +
         tar_member("storages", storages + whole(list({})));
}

std::string write_safetensors(const std::string& header, const std::string& data) {
  return little_endian(header.size(), 8) + header + data;
}

}  // namespace tensorlift::test
