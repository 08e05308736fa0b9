// Offsets and sizes that do not fit in 32 bits.
#include "support/checks.h"
#include "support/pickle_writer.h"

namespace tensorlift::test {
namespace {

constexpr std::uint64_t kHoleBytes = (std::uint64_t{1} << 32) + 4096;
constexpr std::uint64_t kTailBytes = 64;
constexpr std::uint64_t kHugeBytes = kHoleBytes + kTailBytes;

// Each of these files has the tensor "huge", zeros but for its tail, and then "after".
Array array_after() {
  return {"after", noise(40, 1), DType::uint8};
}

std::string huge_dict(const std::string& view) {
  const auto bytes = [&](const char* key, std::uint64_t count) {
    return pickled::tensor(pickled::storage("ByteStorage", key, count, "cpu", view), 0, {count},
                           {1});
  };
  return pickled::dict({{"huge", bytes("0", kHugeBytes)}, {"after", bytes("1", 40)}});
}

SparseBytes huge_zip() {
  auto members = torch_members(huge_dict(""), {noise(kTailBytes), array_after().data});
  members[1].leading_zeros = kHoleBytes;
  return write_sparse_zip(members);
}

SparseBytes huge_legacy() {
  std::string head = write_legacy(huge_dict("N"), Arrays(2));
  head.replace(head.size() - 16, 16, little_endian(kHugeBytes, 8));
  return {
      {0, head},
      {head.size() + kHoleBytes, noise(kTailBytes) + little_endian(40, 8) + array_after().data}};
}

SparseBytes huge_safetensors() {
  const std::string size = std::to_string(kHugeBytes);
  const std::string head =
      write_safetensors(R"({"huge":{"dtype":"U8","shape":[)" + size + R"(],"data_offsets":[0,)" +
                            size + R"(]},"after":{"dtype":"U8","shape":[40],"data_offsets":[)" +
                            size + "," + std::to_string(kHugeBytes + 40) + "]}}",
                        "");
  return {{0, head}, {head.size() + kHoleBytes, noise(kTailBytes) + array_after().data}};
}

TEST(Beyond4GiB, ATensorThereLoadsFromASparseFile) {
  const TempFolder folder;
  for (const SparseBytes& runs : {huge_zip(), huge_legacy(), huge_safetensors()}) {
    const Checkpoint checkpoint = Checkpoint::open(folder.write_sparse(kFileName, runs));
    SCOPED_TRACE(to_string(checkpoint.format()));
    EXPECT_EQ(checkpoint.tensors().at(0).size_bytes, kHugeBytes);
    EXPECT_EQ(checkpoint.data_bytes(), kHugeBytes + 40);
    EXPECT_TRUE(holds(checkpoint.load({.keys = Strings{"after"}}), {array_after()}));
  }
}

// Stands for a device with room for "huge": it keeps only the tail, and counts the rest.
class TailDevice : public Device {
 public:
  Caps caps() const override { return {.name = "tail"}; }

  Buffer allocate(std::uint64_t size_bytes) override { return {1, size_bytes, nullptr}; }

  std::unique_ptr<Staging> staging(std::size_t size_bytes) override {
    return host_->staging(size_bytes);
  }

  void submit(Staging& staging, Direction /*direction*/, std::span<const Copy> copies) override {
    for (const Copy& copy : copies) {
      copied_bytes += copy.size_bytes;
      const std::uint64_t end = copy.buffer_offset + copy.size_bytes;
      for (std::uint64_t at = std::max(copy.buffer_offset, kHoleBytes); at < end; ++at) {
        tail.at(at - kHoleBytes) =
            static_cast<char>(staging.bytes()[copy.staging_offset + at - copy.buffer_offset]);
      }
    }
  }

  void wait(Staging& /*staging*/) override {}

  std::atomic<std::uint64_t> copied_bytes = 0;
  std::string tail = std::string(kTailBytes, '\0');

 private:
  std::shared_ptr<Device> host_ = open_device("cpu");
};

TEST(Beyond4GiB, ARecordThatLongStreamsAndPassesItsChecksum) {
  auto device = std::make_shared<TailDevice>();
  const Checkpoint checkpoint = Checkpoint::open(std::make_shared<SpySource>(huge_zip()));
  const Weights weights = checkpoint.load({.keys = Strings{"huge"},
                                           .transfer = {.host_budget = 4 * kMiB},
                                           .open_device = [&](auto) { return device; }});
  EXPECT_EQ(weights.stats.verified_bytes, kHugeBytes);
  EXPECT_EQ(device->copied_bytes, kHugeBytes);
  EXPECT_TRUE(same_bytes(device->tail, noise(kTailBytes)));
}

}  // namespace
}  // namespace tensorlift::test
