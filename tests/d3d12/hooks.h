// Intercepts methods of a real COM object, by giving it a method table of its own.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <functional>

#include "devices/d3d12/api.h"

namespace tensorlift::test {

// The method at that position in the interface's table. One object at a time can have it hooked.
template <std::size_t kPosition, class Interface, class... Args>
struct Method {
  static HRESULT STDMETHODCALLTYPE call(Interface* self, Args... args) {
    return hook([&] { return real(self, args...); }, args...);
  }

  static constexpr std::size_t kSlot = kPosition;
  static inline decltype(&call) real = nullptr;
  static inline std::function<HRESULT(const std::function<HRESULT()>&, Args...)> hook;
};

template <std::size_t kPosition, class... Args>
using Creator = Method<kPosition, ID3D12Device, Args..., const GUID&, void**>;

using CreateQueue = Creator<8, const D3D12_COMMAND_QUEUE_DESC*>;
using CreateAllocator = Creator<9, D3D12_COMMAND_LIST_TYPE>;
using CreateList =
    Creator<12, UINT, D3D12_COMMAND_LIST_TYPE, ID3D12CommandAllocator*, ID3D12PipelineState*>;
using CheckFeature = Method<13, ID3D12Device, D3D12_FEATURE, void*, UINT>;
using CreateResource =
    Creator<27, const D3D12_HEAP_PROPERTIES*, D3D12_HEAP_FLAGS, const D3D12_RESOURCE_DESC*,
            D3D12_RESOURCE_STATES, const D3D12_CLEAR_VALUE*>;
using CreateFence = Creator<36, std::uint64_t, D3D12_FENCE_FLAGS>;
using RemovedReason = Method<37, ID3D12Device>;
using Signal = Method<14, ID3D12CommandQueue, ID3D12Fence*, std::uint64_t>;

class Hooks {
 public:
  explicit Hooks(IUnknown& object) : object_(d3d12::add_ref(object)), real_(table_pointer()) {
    std::memcpy(table_.data(), real_, sizeof table_);
    table_pointer() = table_.data();
  }

  Hooks(const Hooks&) = delete;
  Hooks& operator=(const Hooks&) = delete;

  ~Hooks() { table_pointer() = real_; }

  // `hook` takes a function that makes the real call, and then the method's arguments.
  template <class Method, class Hook>
  void intercept(const Hook& hook) {
    Method::real = reinterpret_cast<decltype(Method::real)>(real_[Method::kSlot]);
    Method::hook = hook;
    table_[Method::kSlot] = reinterpret_cast<void*>(&Method::call);
  }

 private:
  void**& table_pointer() { return *reinterpret_cast<void***>(object_.get()); }

  d3d12::Ref<IUnknown> object_;
  void** real_;
  std::array<void*, 96> table_{};  // Room for the later interfaces that share the table.
};

}  // namespace tensorlift::test
