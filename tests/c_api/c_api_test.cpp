// The C interface, through its shared library.
#include "tensorlift/c_api.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <random>
#include <stdexcept>
#include <thread>

#include "api/dlpack_abi.h"
#include "support/fixtures.h"

namespace tensorlift::test {
namespace {

// Copies only when it is waited for, and can fail any call.
struct LateDevice {
  struct Pending {
    void* to;
    const void* from;
    std::size_t size_bytes;
    const void* staging;
  };

  static tl_status step(void* user, const std::function<void(LateDevice&)>& work) {
    auto& self = *static_cast<LateDevice*>(user);
    const std::lock_guard lock(self.mutex);
    if (++self.calls == self.failing_call) return TL_DEVICE;
    work(self);
    return TL_OK;
  }

  tl_device_callbacks callbacks() {
    tl_device_callbacks table{};
    table.struct_size = sizeof table;
    table.name = "npu:0";
    table.user = this;
    table.allocate = [](void* user, std::uint64_t size_bytes, tl_buffer* buffer) {
      return step(user, [&](LateDevice& self) {
        buffer->handle = static_cast<std::uint64_t>(self.calls);
        self.buffers[buffer->handle].resize(size_bytes);
      });
    };
    table.release = [](void* user, const tl_buffer* buffer) {
      EXPECT_EQ(static_cast<LateDevice*>(user)->buffers.erase(buffer->handle), 1U);
    };
    table.upload = [](void* user, const tl_buffer* buffer, std::uint64_t offset, const void* data,
                      std::size_t size) {
      return step(user, [&](LateDevice& self) {
        self.pending.push_back({&self.buffers.at(buffer->handle).at(offset), data, size, data});
      });
    };
    table.download = [](void* user, const tl_buffer* buffer, std::uint64_t offset, void* data,
                        std::size_t size) {
      return step(user, [&](LateDevice& self) {
        std::string& held = self.buffers.at(buffer->handle);
        if (self.damaged_byte < held.size()) held[std::exchange(self.damaged_byte, ~0U)] ^= 1;
        self.pending.push_back({data, &held.at(offset), size, data});
      });
    };
    table.wait = [](void* user, void* staging, std::size_t size_bytes) {
      auto& self = *static_cast<LateDevice*>(user);
      const std::lock_guard lock(self.mutex);
      std::erase_if(self.pending, [&](const Pending& copy) {
        const bool due =
            copy.staging >= staging && copy.staging < static_cast<char*>(staging) + size_bytes;
        if (due) std::memcpy(copy.to, copy.from, copy.size_bytes);
        return due;
      });
      return tl_status{++self.calls == self.failing_call ? TL_DEVICE : TL_OK};
    };
    table.register_staging = [](void* user, void*, std::size_t) {
      return step(user, [](LateDevice& self) { ++self.registered; });
    };
    table.unregister_staging = [](void* user, void*, std::size_t) {
      const std::lock_guard lock(static_cast<LateDevice*>(user)->mutex);
      --static_cast<LateDevice*>(user)->registered;
    };
    table.describe_error = [](void*) { return "it is\non fire"; };
    table.destroy = [](void* user) { ++static_cast<LateDevice*>(user)->destroyed; };
    return table;
  }

  std::mutex mutex;
  std::map<std::uint64_t, std::string> buffers;
  std::vector<Pending> pending;
  int calls = 0;
  int failing_call = 0;
  int registered = 0;
  int destroyed = 0;
  std::size_t damaged_byte = ~0U;
};

testing::AssertionResult failed(tl_status found, tl_status wanted, const std::string& words) {
  const std::string message = tl_last_error();
  if (found == wanted && message.find(words) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << found << ": " << message;
}

class CApi : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(tl_checkpoint_open_memory(file.data(), file.size(), &checkpoint), TL_OK);
    options.struct_size = sizeof options;
  }

  void TearDown() override {
    tl_weights_free(weights);
    tl_device_free(options.device);
    tl_checkpoint_free(checkpoint);
  }

  tl_status load() {
    tl_weights_free(weights);
    return tl_load(checkpoint, &options, &weights);
  }

  void plug_in() {
    const tl_device_callbacks table = late.callbacks();
    ASSERT_EQ(tl_device_create(&table, &options.device), TL_OK);
  }

  bool holds_the_arrays() const {
    return std::ranges::all_of(arrays, [this](const Array& array) {
      std::string held(array.data.size(), '\0');
      const tl_tensor* tensor = tl_weights_find(weights, array.name.c_str());
      return tl_tensor_read(tensor, 0, held.data(), held.size()) == TL_OK && held == array.data;
    });
  }

  const Arrays arrays = arrays_of({40, 0, 3 * kMiB, 8});
  const std::string file = write_checkpoint(arrays);
  LateDevice late;
  tl_checkpoint* checkpoint = nullptr;
  tl_weights* weights = nullptr;
  tl_load_options options{};
};

TEST_F(CApi, ListsACheckpoint) {
  ASSERT_EQ(tl_checkpoint_count(checkpoint), arrays.size());
  const tl_tensor* tensor = tl_checkpoint_tensor(checkpoint, 0);
  EXPECT_EQ(std::string(tensor->name, tensor->name_bytes), arrays[0].name);
  EXPECT_STREQ(tensor->dtype, "float32");
  EXPECT_STREQ(tensor->device, "cpu");
  ASSERT_EQ(tensor->rank, 1U);
  EXPECT_EQ(tensor->shape[0], 10);
  EXPECT_EQ(tl_checkpoint_tensor(checkpoint, arrays.size()), nullptr);
  EXPECT_TRUE(failed(tl_tensor_read(tensor, 0, nullptr, 0), TL_INVALID_ARGUMENT, "not loaded"));
}

TEST_F(CApi, WeightsOutliveTheirCheckpoint) {
  ASSERT_EQ(tl_load(checkpoint, nullptr, &weights), TL_OK);
  tl_checkpoint_free(std::exchange(checkpoint, nullptr));
  EXPECT_TRUE(holds_the_arrays());
  EXPECT_EQ(tl_weights_find(weights, "absent"), nullptr);
}

TEST_F(CApi, WeightsOutliveTheCache) {
  ASSERT_EQ(load(), TL_OK);
  EXPECT_EQ(tl_empty_cache(), TL_OK);
  EXPECT_TRUE(holds_the_arrays());
}

TEST_F(CApi, SelectsAndCasts) {
  const char* key = "layer3";
  options.keys = &key;
  options.key_count = 1;
  options.dtype = "float64";
  options.compare = 1;
  ASSERT_EQ(load(), TL_OK);
  ASSERT_EQ(tl_weights_count(weights), 1U);
  EXPECT_EQ(tl_weights_tensor(weights, 0)->buffer.size_bytes, 16U);
}

TEST_F(CApi, OpensAVariantAndListsWhatOverflowed) {
  const auto folder = std::filesystem::path(testing::TempDir()) /
                      ("tensorlift-variant-" + std::to_string(std::random_device()()));
  std::filesystem::create_directory(folder);
  const std::string large("\0\0\0\x7f", 4);  // 2 to the power of 127.
  std::ofstream(folder / "model.safetensors", std::ios::binary) << file;
  std::ofstream(folder / "model.big.safetensors", std::ios::binary)
      << write_checkpoint({{"fine", std::string(4, '\0')}, {"large", large}});
  tl_checkpoint_free(std::exchange(checkpoint, nullptr));
  ASSERT_EQ(tl_checkpoint_open_variant(folder.string().c_str(), "big", &checkpoint), TL_OK);
  options.dtype = "float16";
  ASSERT_EQ(load(), TL_OK);
  ASSERT_NE(tl_weights_overflowed(weights, 0), nullptr);
  EXPECT_STREQ(tl_weights_overflowed(weights, 0)->name, "large");
  EXPECT_EQ(tl_weights_overflowed(weights, 1), nullptr);
  tl_checkpoint_free(std::exchange(checkpoint, nullptr));
  std::filesystem::remove_all(folder);
}

TEST_F(CApi, LoadsIntoTheCallersBuffers) {
  std::map<std::string, std::string> owned;
  options.user = &owned;
  options.allocate = [](void* user, const tl_tensor* tensor, std::uint64_t size,
                        tl_buffer* buffer) {
    std::string& memory = (*static_cast<decltype(owned)*>(user))[tensor->name];
    memory.resize(size);
    buffer->handle = reinterpret_cast<std::uintptr_t>(memory.data());
    return tl_status{TL_OK};
  };
  ASSERT_EQ(load(), TL_OK);
  for (const Array& array : arrays) EXPECT_TRUE(owned.at(array.name) == array.data);

  options.allocate = [](void*, const tl_tensor*, std::uint64_t, tl_buffer* buffer) {
    buffer->size_bytes = 1;
    return tl_status{TL_OK};
  };
  EXPECT_TRUE(failed(load(), TL_DEVICE, "40 are needed"));
  options.allocate = [](auto...) { return tl_status{TL_OUT_OF_MEMORY}; };
  EXPECT_TRUE(failed(load(), TL_OUT_OF_MEMORY, "layer0.weight"));
}

TEST_F(CApi, ReportsProgressAndCancels) {
  std::uint64_t last = 0;
  options.user = &last;
  options.progress = [](void* user, std::uint64_t done_bytes, std::uint64_t) {
    *static_cast<std::uint64_t*>(user) = done_bytes;
    return 0;
  };
  ASSERT_EQ(load(), TL_OK);
  EXPECT_EQ(last, (3 * kMiB) + 48);
  options.progress = [](auto...) { return 1; };
  EXPECT_TRUE(failed(load(), TL_CANCELLED, "cancelled"));
  EXPECT_EQ(weights, nullptr);
  options.progress = [](auto...) -> std::int32_t { throw std::logic_error("thrown"); };
  EXPECT_TRUE(failed(load(), TL_INTERNAL, "thrown"));
}

TEST_F(CApi, ADeviceOfCallbacksLastsUntilItsLastBuffer) {
  plug_in();
  options.host_budget = kMiB;
  options.map_location = "npu";
  ASSERT_EQ(load(), TL_OK);
  tl_device_free(std::exchange(options.device, nullptr));
  EXPECT_STREQ(tl_weights_tensor(weights, 0)->device, "npu:0");
  EXPECT_TRUE(holds_the_arrays());
  EXPECT_EQ(late.destroyed, 0);
  tl_weights_free(std::exchange(weights, nullptr));
  EXPECT_EQ(late.destroyed, 1);
  EXPECT_TRUE(late.buffers.empty());
}

TEST_F(CApi, AFailureOfAnyCallbackEndsTheLoadCleanly) {
  plug_in();
  options.threads = 1;
  for (late.failing_call = 1; load() != TL_OK; ++late.failing_call, late.calls = 0) {
    ASSERT_TRUE(failed(TL_DEVICE, TL_DEVICE, "on fire")) << late.failing_call;
    ASSERT_EQ(std::strchr(tl_last_error(), '\n'), nullptr);
    ASSERT_TRUE(late.buffers.empty() && late.pending.empty() && late.registered == 0);
  }
  EXPECT_GT(late.failing_call, 8);
}

TEST_F(CApi, ComparingFindsOneWrongBit) {
  plug_in();
  options.compare = 1;
  late.damaged_byte = (2 * kMiB) + 5;
  EXPECT_TRUE(failed(load(), TL_DEVICE, "\"layer2.weight\": byte 2097157 is"));
  EXPECT_EQ(load(), TL_OK);
}

TEST_F(CApi, ADlpackTensorOutlivesTheWeights) {
  ASSERT_EQ(load(), TL_OK);
  DLManagedTensorVersioned* exported = nullptr;
  ASSERT_EQ(tl_tensor_to_dlpack(tl_weights_tensor(weights, 0), &exported), TL_OK);
  plug_in();
  ASSERT_EQ(load(), TL_OK);
  auto* managed = reinterpret_cast<dlpack::Versioned*>(exported);
  EXPECT_EQ(std::string(static_cast<char*>(managed->view.data), 40), arrays[0].data);
  EXPECT_EQ(managed->view.shape[0], 10);
  managed->deleter(managed);
  EXPECT_TRUE(failed(tl_tensor_to_dlpack(tl_weights_tensor(weights, 0), &exported), TL_UNSUPPORTED,
                     "npu:0"));
}

TEST_F(CApi, ServesShorterAndLongerStructs) {
  options.compare = 1;
  options.progress = [](auto...) { return 1; };
  options.struct_size = offsetof(tl_load_options, user);
  EXPECT_EQ(load(), TL_OK);
  options.struct_size = 0;
  EXPECT_TRUE(failed(load(), TL_INVALID_ARGUMENT, "struct_size"));

  struct {
    tl_load_options known;
    std::uint64_t added;
  } newer{};

  newer.known.struct_size = sizeof newer;
  EXPECT_EQ(tl_load(checkpoint, &newer.known, &weights), TL_OK);
  tl_weights_free(weights);
  newer.added = 1;
  EXPECT_TRUE(failed(tl_load(checkpoint, &newer.known, &weights), TL_UNSUPPORTED, "version 3"));
}

TEST_F(CApi, ListsDevicesAndTheReasonsForAbsentOnes) {
  std::map<std::string, bool> listed;
  const auto visit = [](void* user, const char* name, std::int32_t is_available,
                        const char* description, std::uint64_t memory_bytes) {
    EXPECT_STRNE(description, "");
    EXPECT_EQ(is_available != 0, memory_bytes != 0);
    (*static_cast<decltype(listed)*>(user))[name] = is_available != 0;
  };
  ASSERT_EQ(tl_list_devices(visit, &listed), TL_OK);
  EXPECT_TRUE(listed.at("cpu"));
  EXPECT_EQ(listed.count("cuda") + listed.count("cuda:0"), 1U);
}

TEST_F(CApi, IdentifiesEachDirect3DAdapterAndNoOther) {
  std::int32_t count = 0;
  const auto visit = [](void* user, const char* name, std::int32_t, const char*, std::uint64_t) {
    if (std::string_view(name).starts_with("d3d12:")) ++*static_cast<std::int32_t*>(user);
  };
  ASSERT_EQ(tl_list_devices(visit, &count), TL_OK);
  const bool is_windows = std::string_view(TENSORLIFT_PLATFORM) == "windows";
  std::uint64_t luid = 0;
  std::int32_t number = 0;
  for (std::int32_t index = 0; index < count; ++index) {
    ASSERT_EQ(tl_d3d12_adapter(index, &luid, &number), TL_OK);
    EXPECT_EQ(luid != 0, is_windows);
    EXPECT_EQ(number != -1, is_windows);
  }
  EXPECT_EQ(tl_d3d12_adapter(count, &luid, &number), TL_UNAVAILABLE);
  EXPECT_EQ(tl_d3d12_adapter(-1, &luid, &number), TL_UNAVAILABLE);
}

TEST_F(CApi, SaysWhatIsWrong) {
  tl_checkpoint* other = checkpoint;
  EXPECT_TRUE(
      failed(tl_checkpoint_open("absent-\xc3\xa9.pt", &other), TL_IO, "absent-\xc3\xa9.pt"));
  EXPECT_EQ(other, nullptr);
  EXPECT_TRUE(failed(tl_checkpoint_open_memory(file.data(), 900, &other), TL_CORRUPT, "truncated"));
  EXPECT_TRUE(failed(tl_checkpoint_open(nullptr, &other), TL_INVALID_ARGUMENT, "path is NULL"));
  EXPECT_TRUE(failed(tl_load(nullptr, nullptr, &weights), TL_INVALID_ARGUMENT, "checkpoint"));
  EXPECT_TRUE(failed(tl_load(checkpoint, nullptr, nullptr), TL_INVALID_ARGUMENT, "result"));
  EXPECT_TRUE(failed(tl_device_open("npu", &options.device), TL_UNAVAILABLE, "npu"));
  tl_device_callbacks table = late.callbacks();
  table.upload = nullptr;
  EXPECT_TRUE(failed(tl_device_create(&table, &options.device), TL_INVALID_ARGUMENT, "upload"));
  EXPECT_EQ(late.destroyed, 0);
  std::thread([] { EXPECT_STREQ(tl_last_error(), ""); }).join();
}

}  // namespace
}  // namespace tensorlift::test
