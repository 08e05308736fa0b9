// Direct3D 12's declarations, from the Windows SDK or from vkd3d, and references to its objects.
#pragma once

#include <memory>

// sources.cmake defines WIDL_EXPLICIT_AGGREGATE_RETURNS. Without it, mingw's and vkd3d's headers
// have GCC call the methods that return a struct in a way that corrupts the stack.
#ifdef _WIN32
#include <windows.h>
// It needs the header above.
#include <d3d12.h>
#else
#include <vkd3d_windows.h>
// It needs the header above.
#include <vkd3d_d3d12.h>
#endif

namespace tensorlift::d3d12 {

template <class Interface>
const GUID& iid_of() {
#ifdef _WIN32
  return __uuidof(Interface);
#else
  return __vkd3d_uuidof<Interface>();
#endif
}

inline constexpr D3D12_HEAP_PROPERTIES kDefaultHeap{D3D12_HEAP_TYPE_DEFAULT, {}, {}, 0, 0};

struct Releaser {
  void operator()(IUnknown* object) const { object->Release(); }
};

// One counted reference.
template <class Interface>
using Ref = std::unique_ptr<Interface, Releaser>;

template <class Interface>
Ref<Interface> add_ref(Interface& object) {
  object.AddRef();
  return Ref<Interface>(&object);
}

// Calls `make` with the two parameters through which COM hands out an object, and keeps that.
template <class Interface, class Make>
HRESULT receive(Ref<Interface>& out, const Make& make) {
  void* object = nullptr;
  const HRESULT result = make(iid_of<Interface>(), &object);
  if (SUCCEEDED(result)) out.reset(static_cast<Interface*>(object));
  return result;
}

}  // namespace tensorlift::d3d12
