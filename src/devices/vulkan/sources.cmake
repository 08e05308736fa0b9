target_sources(tensorlift PRIVATE
  devices/vulkan/adapter.cpp
  devices/vulkan/allocation.cpp
  devices/vulkan/api.cpp
  devices/vulkan/context.cpp
  devices/vulkan/device.cpp
  devices/vulkan/pool.cpp
  devices/vulkan/slot.cpp
)
