// Windows' own Direct3D 12, with adapters from DXGI.
#include <array>
#include <bit>
#include <mutex>
#include <utility>

#include "devices/d3d12/platform.h"
#include "devices/d3d12/result.h"
#include "platform/library.h"
// It needs windows.h, which api.h includes.
#include <dxgi1_6.h>

namespace tensorlift::d3d12 {
namespace {

struct Driver {
  decltype(&D3D12CreateDevice) create_device;
  decltype(&CreateDXGIFactory1) create_factory;
};

const Driver& driver() {
  static const Driver loaded{
      reinterpret_cast<decltype(Driver::create_device)>(
          SharedLibrary("d3d12.dll").symbol("D3D12CreateDevice")),
      reinterpret_cast<decltype(Driver::create_factory)>(
          SharedLibrary("dxgi.dll").symbol("CreateDXGIFactory1")),
  };
  return loaded;
}

// A factory is slow to create, so one serves until the adapters change. It is never released at
// exit, when DXGI may be gone.
Ref<IDXGIFactory6> current_factory() {
  static std::mutex mutex;
  static IDXGIFactory6* kept = nullptr;
  const std::scoped_lock lock(mutex);
  if (kept == nullptr || !kept->IsCurrent()) {
    Ref<IDXGIFactory6> factory;
    check_available(receive(factory, driver().create_factory),
                    "DXGI 1.6, which needs Windows 10 version 1803, did not start");
    const Ref<IDXGIFactory6> stale(std::exchange(kept, factory.release()));
  }
  return add_ref(*kept);
}

std::string description_of(const DXGI_ADAPTER_DESC1& desc) {
  // A UTF-16 unit takes at most three bytes.
  std::array<char, 2 * sizeof desc.Description> text{};
  WideCharToMultiByte(CP_UTF8, 0, desc.Description, -1, text.data(),
                      static_cast<int>(text.size() - 1), nullptr, nullptr);
  return text.data();
}

// A discrete GPU can borrow system memory too, but weights there are not on the device. An adapter
// with unified memory has no budget outside its local segment group.
std::uint64_t memory_of(IDXGIAdapter3& adapter, const DXGI_ADAPTER_DESC1& desc) {
  DXGI_QUERY_VIDEO_MEMORY_INFO remote{};
  const bool discrete =
      SUCCEEDED(adapter.QueryVideoMemoryInfo(0, DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL, &remote)) &&
      remote.Budget != 0 && desc.DedicatedVideoMemory != 0;
  const std::uint64_t dedicated_bytes = desc.DedicatedVideoMemory;
  return discrete ? dedicated_bytes
                  : dedicated_bytes + desc.DedicatedSystemMemory + desc.SharedSystemMemory;
}

std::optional<int> dxgi_index_of(IDXGIFactory6& factory, std::uint64_t luid) {
  IDXGIAdapter1* found = nullptr;
  for (UINT index = 0; SUCCEEDED(factory.EnumAdapters1(index, &found)); ++index) {
    const Ref<IDXGIAdapter1> adapter(found);
    DXGI_ADAPTER_DESC1 desc{};
    if (SUCCEEDED(adapter->GetDesc1(&desc)) &&
        std::bit_cast<std::uint64_t>(desc.AdapterLuid) == luid) {
      return static_cast<int>(index);
    }
  }
  return std::nullopt;
}

class EventWaiter final : public FenceWaiter {
 public:
  ~EventWaiter() override {
    if (event_ != nullptr) CloseHandle(event_);
  }

  HRESULT wait_briefly(ID3D12Fence& fence, std::uint64_t value) override {
    constexpr DWORD kMilliseconds = 100;
    if (event_ == nullptr) event_ = CreateEventW(nullptr, FALSE, FALSE, nullptr);
    if (event_ == nullptr) return E_OUTOFMEMORY;
    const HRESULT result = fence.SetEventOnCompletion(value, event_);
    if (FAILED(result)) return result;
    return WaitForSingleObject(event_, kMilliseconds) == WAIT_FAILED ? E_FAIL : S_OK;
  }

 private:
  HANDLE event_ = nullptr;
};

}  // namespace

std::vector<Adapter> find_adapters() {
  const Ref<IDXGIFactory6> factory = current_factory();
  std::vector<Adapter> adapters;
  std::vector<Adapter> software;
  for (UINT index = 0;; ++index) {
    Ref<IDXGIAdapter3> found;
    const HRESULT result = receive(found, [&](const GUID& iid, void** out) {
      return factory->EnumAdapterByGpuPreference(index, DXGI_GPU_PREFERENCE_HIGH_PERFORMANCE, iid,
                                                 out);
    });
    if (result == DXGI_ERROR_NOT_FOUND) break;
    check_available(result, "DXGI cannot list the adapters");
    const std::shared_ptr<IDXGIAdapter3> adapter = std::move(found);
    DXGI_ADAPTER_DESC1 desc{};
    check_available(adapter->GetDesc1(&desc), "DXGI cannot describe an adapter");
    const auto luid = std::bit_cast<std::uint64_t>(desc.AdapterLuid);
    ((desc.Flags & DXGI_ADAPTER_FLAG_SOFTWARE) != 0 ? software : adapters)
        .push_back({description_of(desc), memory_of(*adapter, desc), luid,
                    [adapter](const GUID& iid, void** out) {
                      return driver().create_device(adapter.get(), D3D_FEATURE_LEVEL_11_0, iid,
                                                    out);
                    },
                    luid, dxgi_index_of(*factory, luid)});
  }
  adapters.insert(adapters.end(), software.begin(), software.end());
  if (adapters.empty()) fail(ErrorKind::unavailable, "DXGI sees no adapter");
  return adapters;
}

std::uint64_t adapter_id(ID3D12Device& device) {
  return std::bit_cast<std::uint64_t>(device.GetAdapterLuid());
}

std::unique_ptr<FenceWaiter> make_fence_waiter() {
  return std::make_unique<EventWaiter>();
}

}  // namespace tensorlift::d3d12
