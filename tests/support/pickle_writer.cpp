#include "support/pickle_writer.h"

#include <numeric>

#include "support/zip_writer.h"

namespace tensorlift::test::pickled {
namespace {

std::string joined(const std::vector<std::string>& items) {
  return std::accumulate(items.begin(), items.end(), std::string());
}

std::string integers(const std::vector<std::uint64_t>& values) {
  std::string opcodes = "(";
  for (const std::uint64_t value : values) opcodes += integer(value);
  return opcodes + "t";
}

}  // namespace

std::string text(const std::string& value) {
  return "X" + little_endian(value.size(), 4) + value;
}

std::string integer(std::uint64_t value) {
  return value < 256 ? "K" + little_endian(value, 1) : "\x8a\x08" + little_endian(value, 8);
}

std::string tuple(const std::vector<std::string>& items) {
  return "(" + joined(items) + "t";
}

std::string list(const std::vector<std::string>& items) {
  return "](" + joined(items) + "e";
}

std::string dict(const Entries& entries) {
  std::string opcodes = "}(";
  for (const auto& [key, value] : entries) opcodes += text(key) + value;
  return opcodes + "u";
}

std::string global(const std::string& module, const std::string& name) {
  return "c" + module + "\n" + name + "\n";
}

std::string call(const std::string& function, const std::vector<std::string>& arguments) {
  return function + tuple(arguments) + "R";
}

std::string storage(const std::string& torch_class, const std::string& key, std::uint64_t count,
                    const std::string& device, const std::string& view) {
  const std::string type =
      global(torch_class == "UntypedStorage" ? "torch.storage" : "torch", torch_class);
  return tuple({text("storage"), type, text(key), text(device), integer(count), view}) + "Q";
}

std::string tensor(const std::string& storage, std::uint64_t offset,
                   const std::vector<std::uint64_t>& shape,
                   const std::vector<std::uint64_t>& strides, const std::string& dtype) {
  const std::string hooks = call(global("collections", "OrderedDict"), {});
  return call(global("torch._utils", dtype.empty() ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3"),
              {storage, integer(offset), integers(shape), integers(strides), "\x89", hooks,
               dtype.empty() ? "" : global("torch", dtype)});
}

std::string whole(const std::string& value) {
  return "\x80\x02" + value + ".";
}

}  // namespace tensorlift::test::pickled
