// Allocates and pins memory under the current context. The caller holds the machine's lock.
#pragma once

#include "driver/machine.h"

namespace substitute {

inline Address address_of(const void* pointer) {
  return reinterpret_cast<Address>(pointer);
}

Result allocate_on_device(Address* address, std::size_t size_bytes);

Result allocate_pinned(void** pointer, std::size_t size_bytes);
Result free_pinned(void* pointer);

Result register_host(void* pointer, std::size_t size_bytes, unsigned flags);
Result unregister_host(void* pointer);

}  // namespace substitute
