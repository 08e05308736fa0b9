// Runs multiply.comp on a device that tensorlift opened. This is plain Vulkan.
#pragma once

#include <tensorlift/vulkan.h>
#include <vulkan/vulkan.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <vector>

// The shader's push constants. The offset and the strides are in elements.
struct Matrix {
  std::uint32_t rows, columns, offset, row_stride, column_stride;
};

class Multiplier {
 public:
  Multiplier(tensorlift::VulkanHandles handles, const std::filesystem::path& shader);

  // Takes W, x and y. Blocks until y is written.
  void run(const Matrix& matrix, const std::array<tensorlift::Buffer, 3>& buffers);

 private:
  template <class Info, class Handle>
  Handle make(VkResult (*create)(VkDevice, const Info*, const VkAllocationCallbacks*, Handle*),
              void (*destroy)(VkDevice, Handle, const VkAllocationCallbacks*), const Info& info);

  tensorlift::VulkanHandles handles_;  // Keeps the device alive.
  VkDevice device_;
  std::vector<std::shared_ptr<void>> objects_;
  std::uint32_t largest_range_bytes_ = 0;
  VkPipelineLayout layout_{};
  VkPipeline pipeline_{};
  VkDescriptorSet set_{};
  VkCommandBuffer commands_{};
};
