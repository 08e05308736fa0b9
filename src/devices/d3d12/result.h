// Direct3D's result codes in messages.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include "base/fail.h"
#include "devices/d3d12/api.h"

namespace tensorlift::d3d12 {

inline std::string describe(HRESULT result) {
  // By number, because vkd3d's headers lack most of them.
  constexpr auto kNames = std::to_array<std::pair<std::uint32_t, const char*>>({
      {0x80004002, "E_NOINTERFACE"},
      {0x80004005, "E_FAIL"},
      {0x8007000E, "E_OUTOFMEMORY"},
      {0x80070057, "E_INVALIDARG"},
      {0x887A0001, "DXGI_ERROR_INVALID_CALL"},
      {0x887A0004, "DXGI_ERROR_UNSUPPORTED"},
      {0x887A0005, "DXGI_ERROR_DEVICE_REMOVED"},
      {0x887A0006, "DXGI_ERROR_DEVICE_HUNG"},
      {0x887A0007, "DXGI_ERROR_DEVICE_RESET"},
      {0x887A0020, "DXGI_ERROR_DRIVER_INTERNAL_ERROR"},
  });
  const auto code = static_cast<std::uint32_t>(result);
  for (const auto& [known, name] : kNames) {
    if (known == code) return name;
  }
  return fmt::format("HRESULT {:#010x}", code);
}

inline void check_available(HRESULT result, std::string_view failure) {
  if (FAILED(result)) fail(ErrorKind::unavailable, "{} ({})", failure, describe(result));
}

}  // namespace tensorlift::d3d12
