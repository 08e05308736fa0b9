// The Direct3D 12 back end on a working device.
#include <atomic>
#include <bit>

#include "d3d12/fixture.h"
#include "devices/d3d12/platform.h"
#include "devices/d3d12/result.h"

namespace tensorlift::test {
namespace {

std::shared_ptr<Device> open_staged() {
  return open_d3d12_device(0, {.force_staging = true});
}

// The suite expects every call to give the same ID3D12Device, so it lasts as long as the process.
std::shared_ptr<Device> open_adopted() {
  static ID3D12Device* const callers = [] {
    Ref<ID3D12Device> created;
    d3d12::check_available(d3d12::receive(created, d3d12::find_adapters().front().create_device),
                           "there is no device");
    return created.release();
  }();
  return adopt_d3d12_device(callers, direct_queue_of(*callers).get(), {.force_staging = true});
}

INSTANTIATE_TEST_SUITE_P(D3D12, Conformance, testing::Values(Backend{"d3d12:0"}));
INSTANTIATE_TEST_SUITE_P(D3D12Staged, Conformance,
                         testing::Values(Backend{"d3d12:0", open_staged}));
INSTANTIATE_TEST_SUITE_P(D3D12Adopted, Conformance,
                         testing::Values(Backend{"d3d12:0", open_adopted}));
INSTANTIATE_TEST_SUITE_P(D3D12, Direct3D, testing::Values(Backend{"d3d12:0", open_staged}));

D3D12_HEAP_PROPERTIES heap_of(const Buffer& buffer) {
  D3D12_HEAP_PROPERTIES heap = d3d12::kDefaultHeap;
  D3D12_HEAP_FLAGS flags{};
  EXPECT_EQ(resource_of(buffer).GetHeapProperties(&heap, &flags), S_OK);
  return heap;
}

// A buffer of the caller's own, of 256 bytes, or with `texture` a texture.
Buffer callers_resource(ID3D12Device& device, D3D12_HEAP_TYPE type, D3D12_RESOURCE_STATES state,
                        bool texture = false) {
  const D3D12_HEAP_PROPERTIES heap{type, {}, {}, 0, 0};
  D3D12_RESOURCE_DESC desc{D3D12_RESOURCE_DIMENSION_BUFFER, 0, 256, 1, 1, 1, {}, {1, 0},
                           D3D12_TEXTURE_LAYOUT_ROW_MAJOR,  {}};
  if (texture) {
    desc.Dimension = D3D12_RESOURCE_DIMENSION_TEXTURE2D;
    desc.Format = DXGI_FORMAT_R8_UNORM;
    desc.Layout = D3D12_TEXTURE_LAYOUT_UNKNOWN;
  }
  Ref<ID3D12Resource> resource;
  EXPECT_EQ(d3d12::receive(resource,
                           [&](const GUID& iid, void** out) {
                             return device.CreateCommittedResource(&heap, {}, &desc, state, nullptr,
                                                                   iid, out);
                           }),
            S_OK);
  return {reinterpret_cast<std::uintptr_t>(resource.get()), 256, std::move(resource)};
}

TEST_P(Direct3D, AnAdaptersLuidIsThatOfItsDevice) {
  const D3D12Adapter adapter = list_d3d12_adapters().front();
  EXPECT_EQ(adapter.device.name, "d3d12:0");
  if (std::string_view(TENSORLIFT_PLATFORM) == "windows") {
    EXPECT_EQ(adapter.luid, std::bit_cast<std::uint64_t>(native->GetAdapterLuid()));
    EXPECT_TRUE(adapter.onnxruntime_device_id);
  } else {
    EXPECT_FALSE(adapter.luid || adapter.onnxruntime_device_id);
  }
}

TEST_P(Direct3D, DmlIsAnotherNameForIt) {
  const auto other = open_device("dml");
  EXPECT_EQ(other->caps().name, "d3d12:0");
  EXPECT_EQ(&native_of(*other), native);
  EXPECT_ERROR(open_device("d3d12:99"), unavailable, "d3d12:99", "adapter");
}

TEST_P(Direct3D, EachTensorIsAResourceThatDirectMlCanBind) {
  const Arrays arrays{{"empty", "", DType::uint8},
                      {"one", noise(1), DType::uint8},
                      {"odd", noise(4098), DType::float16},
                      {"even", noise(64)}};
  const Weights weights = load(open_arrays(arrays));
  ASSERT_TRUE(holds(weights, arrays));
  std::vector<std::uint64_t> widths;
  for (const Tensor& tensor : weights.tensors) {
    const D3D12_RESOURCE_DESC desc = resource_of(tensor.buffer).GetDesc();
    EXPECT_EQ(desc.Dimension, D3D12_RESOURCE_DIMENSION_BUFFER);
    EXPECT_EQ(desc.Flags, D3D12_RESOURCE_FLAG_ALLOW_UNORDERED_ACCESS);
    EXPECT_EQ(heap_of(tensor.buffer).Type, D3D12_HEAP_TYPE_DEFAULT);
    EXPECT_EQ(tensor.buffer.offset_bytes, 0U);
    widths.push_back(desc.Width);
  }
  EXPECT_EQ(widths, (std::vector<std::uint64_t>{4, 4, 4100, 64}));
}

TEST_P(Direct3D, OnlyCoherentUnifiedMemoryIsWrittenDirectly) {
  struct Case {
    BOOL unified;
    BOOL coherent;
    bool force_staging;
    bool direct;
  };

  std::vector<D3D12_COMMAND_LIST_TYPE> lists;
  hooks->intercept<CreateList>([&](const auto& real, UINT, auto type, auto&&...) {
    lists.push_back(type);
    return real();
  });
  for (const Case& with : {Case{0, 0, false, false}, Case{1, 0, false, false},
                           Case{1, 1, true, false}, Case{1, 1, false, true}}) {
    pretend(D3D12_FEATURE_ARCHITECTURE,
            D3D12_FEATURE_DATA_ARCHITECTURE{0, 0, with.unified, with.coherent});
    adopt({.force_staging = with.force_staging});
    lists.clear();
    const Buffer buffer = uploaded("bytes");
    EXPECT_EQ(contents(*device, buffer), "bytes");
    EXPECT_EQ(heap_of(buffer).Type, with.direct ? D3D12_HEAP_TYPE_CUSTOM : D3D12_HEAP_TYPE_DEFAULT);
    EXPECT_EQ(resource_of(buffer).GetDesc().Flags, D3D12_RESOURCE_FLAG_ALLOW_UNORDERED_ACCESS);
    EXPECT_EQ(lists, std::vector(with.direct ? 0 : 2, D3D12_COMMAND_LIST_TYPE_COPY));
  }
}

TEST_P(Direct3D, ABufferThatTheCpuMayNotSeeIsFilledByTheQueue) {
  constexpr std::uint64_t kRefusedBytes = 12;
  pretend(D3D12_FEATURE_ARCHITECTURE, D3D12_FEATURE_DATA_ARCHITECTURE{0, 0, 1, 1});
  hooks->intercept<CreateResource>([&](const auto& real, const auto* heap, auto, const auto* desc,
                                       auto&&...) {
    const bool is_refused = heap->Type == D3D12_HEAP_TYPE_CUSTOM && desc->Width == kRefusedBytes &&
                            desc->Flags != D3D12_RESOURCE_FLAG_NONE;
    return is_refused ? E_INVALIDARG : real();
  });
  adopt({});
  const Buffer buffer = uploaded("twelve bytes");
  EXPECT_EQ(heap_of(buffer).Type, D3D12_HEAP_TYPE_DEFAULT);
  EXPECT_EQ(contents(*device, buffer), "twelve bytes");
  EXPECT_EQ(heap_of(uploaded("few")).Type, D3D12_HEAP_TYPE_CUSTOM);
}

TEST_P(Direct3D, OneBatchFillsBuffersOfEitherHeap) {
  pretend(D3D12_FEATURE_ARCHITECTURE, D3D12_FEATURE_DATA_ARCHITECTURE{0, 0, 1, 1});
  adopt({});
  const Buffer ours = device->allocate(3);
  const Buffer callers =
      callers_resource(*native, D3D12_HEAP_TYPE_DEFAULT, D3D12_RESOURCE_STATE_COMMON);
  const Buffer part{callers.handle, 3, nullptr, 253};
  transfer(*staged("abcdef"), Direction::to_device, {{&ours, 0, 0, 3}, {&part, 0, 3, 3}});
  EXPECT_EQ(contents(*opened, ours), "abc");
  EXPECT_EQ(contents(*device, callers).substr(253), "def");
}

TEST_P(Direct3D, ASlotCanTurnAroundWithoutAWait) {
  const Buffer buffer = device->allocate(3);
  const auto staging = staged("abc...");
  device->submit(*staging, Direction::to_device, std::array{Copy{&buffer, 0, 0, 3}});
  transfer(*staging, Direction::to_host, {{&buffer, 0, 3, 3}});
  EXPECT_EQ(front_of(*staging, 6), "abcabc");
}

TEST_P(Direct3D, RefusesCopiesThatDirect3DForbids) {
  const auto staging = staged("abcd");
  const auto upload = [&](const Buffer& buffer) {
    transfer(*staging, Direction::to_device, {{&buffer, 0, 0, 4}});
  };
  const Buffer small = device->allocate(8);
  EXPECT_ERROR(upload({small.handle, 4, nullptr, 5}), invalid_argument, "offset 5", "of 8");
  EXPECT_ERROR(upload({0, 4, nullptr}), invalid_argument, "not a resource");
  EXPECT_ERROR(
      upload(callers_resource(*native, D3D12_HEAP_TYPE_DEFAULT, D3D12_RESOURCE_STATE_COMMON, true)),
      invalid_argument, "texture");
  EXPECT_ERROR(
      upload(callers_resource(*native, D3D12_HEAP_TYPE_UPLOAD, D3D12_RESOURCE_STATE_GENERIC_READ)),
      invalid_argument, "UPLOAD");
  EXPECT_ERROR(contents(*device, callers_resource(*native, D3D12_HEAP_TYPE_READBACK,
                                                  D3D12_RESOURCE_STATE_COPY_DEST)),
               invalid_argument, "READBACK");
  EXPECT_EQ(contents(*device, uploaded("fine")), "fine");
}

TEST_P(Direct3D, RefusesObjectsOfAnotherDevice) {
  EXPECT_ERROR(adopt_d3d12_device(nullptr), invalid_argument, "null");
  EXPECT_ERROR(d3d12_device_of(*open_device("cpu")), invalid_argument, "cpu");
  Ref<ID3D12Device> other;
  ASSERT_EQ(d3d12::receive(other, d3d12::find_adapters().back().create_device), S_OK);
  if (other.get() == native)
    GTEST_SKIP() << "this system has one device per adapter, and one adapter";
  EXPECT_ERROR(adopt({}, direct_queue_of(*other).get()), invalid_argument, "another device");
  const Buffer foreign = adopt_d3d12_device(other.get())->allocate(4);
  EXPECT_ERROR(contents(*device, foreign), invalid_argument, "not a resource of d3d12:0");
}

TEST_P(Direct3D, ALargestBufferIsRespected) {
  pretend(D3D12_FEATURE_GPU_VIRTUAL_ADDRESS_SUPPORT,
          D3D12_FEATURE_DATA_GPU_VIRTUAL_ADDRESS_SUPPORT{20, 40});
  adopt();
  EXPECT_EQ(device->allocate(kMiB).size_bytes, kMiB);
  EXPECT_ERROR(device->allocate(kMiB + 1), out_of_memory, "largest buffer has 1048576");
}

TEST_P(Direct3D, BuffersTogetherStayWithinTheAdaptersMemory) {
  // The driver is asked for small resources, so that the test takes no memory.
  hooks->intercept<CreateResource>([](const auto& real, auto*, auto, auto* desc, auto&&...) {
    const_cast<D3D12_RESOURCE_DESC*>(desc)->Width = 4;
    return real();
  });
  pretend(D3D12_FEATURE_GPU_VIRTUAL_ADDRESS_SUPPORT,
          D3D12_FEATURE_DATA_GPU_VIRTUAL_ADDRESS_SUPPORT{48, 48});
  adopt();
  const std::uint64_t memory_bytes = d3d12::find_adapters().front().memory_bytes;
  Buffer most = device->allocate(memory_bytes - 100);
  EXPECT_ERROR(device->allocate(101), out_of_memory, std::to_string(memory_bytes));
  most = {};
  EXPECT_EQ(device->allocate(memory_bytes).size_bytes, memory_bytes);
}

TEST_P(Direct3D, StagingForAGibibyteIsCachedAndWithinTheBudget) {
  constexpr std::uint64_t kGiB = 1024 * kMiB;
  constexpr std::uint64_t kBudget = 16 * kMiB;
  std::atomic<std::uint64_t> staging_bytes = 0;
  hooks->intercept<CreateResource>(
      [&](const auto& real, auto* heap, auto, auto* desc, auto state, auto&&...) {
        EXPECT_EQ(state, D3D12_RESOURCE_STATE_COMMON);
        if (desc->Width != kGiB) {
          EXPECT_EQ(heap->CPUPageProperty, D3D12_CPU_PAGE_PROPERTY_WRITE_BACK);
          staging_bytes += desc->Width;
        }
        return real();
      });
  const std::string size = std::to_string(kGiB);
  const std::string head = write_safetensors(
      R"({"big":{"dtype":"U8","shape":[)" + size + R"(],"data_offsets":[0,)" + size + "]}}", "");
  const std::array<std::uint64_t, 3> marked{0, (kGiB / 2) - 50, kGiB - 100};
  SparseBytes runs{{0, head}};
  for (const std::uint64_t at : marked) runs[head.size() + at] = noise(100, at);
  const Weights weights = load(Checkpoint::open(std::make_shared<SpySource>(runs)),
                               {.transfer = {.host_budget = kBudget}});
  EXPECT_GT(staging_bytes, 0U);
  EXPECT_LE(staging_bytes, kBudget);
  for (const std::uint64_t at : marked) {
    const Buffer part{weights.at("big").buffer.handle, 100, nullptr, at};
    EXPECT_TRUE(same_bytes(contents(*device, part), noise(100, at)));
  }
}

}  // namespace
}  // namespace tensorlift::test
