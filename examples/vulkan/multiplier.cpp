#include "multiplier.h"

#include <bit>
#include <fstream>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

namespace {

void check(VkResult result) {
  if (result != VK_SUCCESS) throw std::runtime_error("Vulkan error " + std::to_string(result));
}

std::vector<std::uint32_t> read_words(const std::filesystem::path& path) {
  std::vector<std::uint32_t> words(std::filesystem::file_size(path) / 4);
  std::ifstream(path, std::ios::binary)
      .read(reinterpret_cast<char*>(words.data()), std::ssize(words) * 4);
  return words;
}

VkResult create_pipeline(VkDevice device, const VkComputePipelineCreateInfo* info,
                         const VkAllocationCallbacks* host, VkPipeline* pipeline) {
  return vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, info, host, pipeline);
}

}  // namespace

template <class Info, class Handle>
Handle Multiplier::make(VkResult (*create)(VkDevice, const Info*, const VkAllocationCallbacks*,
                                           Handle*),
                        void (*destroy)(VkDevice, Handle, const VkAllocationCallbacks*),
                        const Info& info) {
  Handle handle{};
  check(create(device_, &info, nullptr, &handle));
  objects_.emplace_back(
      handle, [device = device_, destroy](Handle made) { destroy(device, made, nullptr); });
  return handle;
}

Multiplier::Multiplier(tensorlift::VulkanHandles handles, const std::filesystem::path& shader)
    : handles_(std::move(handles)), device_(static_cast<VkDevice>(handles_.device)) {
  VkPhysicalDeviceProperties gpu;
  vkGetPhysicalDeviceProperties(static_cast<VkPhysicalDevice>(handles_.physical_device), &gpu);
  largest_range_bytes_ = gpu.limits.maxStorageBufferRange;

  std::array<VkDescriptorSetLayoutBinding, 3> bindings{};
  for (std::uint32_t i = 0; i < 3; ++i) {
    bindings[i] = {i, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT};
  }
  VkDescriptorSetLayout set_layout =
      make(vkCreateDescriptorSetLayout, vkDestroyDescriptorSetLayout,
           {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
            .bindingCount = 3,
            .pBindings = bindings.data()});
  const VkPushConstantRange constants{VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(Matrix)};
  layout_ = make(vkCreatePipelineLayout, vkDestroyPipelineLayout,
                 {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                  .setLayoutCount = 1,
                  .pSetLayouts = &set_layout,
                  .pushConstantRangeCount = 1,
                  .pPushConstantRanges = &constants});
  const std::vector<std::uint32_t> code = read_words(shader);
  VkShaderModule compiled = make(vkCreateShaderModule, vkDestroyShaderModule,
                                 {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                  .codeSize = code.size() * 4,
                                  .pCode = code.data()});
  pipeline_ = make(create_pipeline, vkDestroyPipeline,
                   {.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                    .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                              .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                              .module = compiled,
                              .pName = "main"},
                    .layout = layout_});

  const VkDescriptorPoolSize descriptors{VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 3};
  const VkDescriptorSetAllocateInfo set{
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
      .descriptorPool = make(vkCreateDescriptorPool, vkDestroyDescriptorPool,
                             {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                              .maxSets = 1,
                              .poolSizeCount = 1,
                              .pPoolSizes = &descriptors}),
      .descriptorSetCount = 1,
      .pSetLayouts = &set_layout};
  check(vkAllocateDescriptorSets(device_, &set, &set_));
  const VkCommandBufferAllocateInfo commands{
      .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
      .commandPool = make(vkCreateCommandPool, vkDestroyCommandPool,
                          {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                           .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                           .queueFamilyIndex = handles_.queue_family}),
      .commandBufferCount = 1};
  check(vkAllocateCommandBuffers(device_, &commands, &commands_));
}

void Multiplier::run(const Matrix& matrix, const std::array<tensorlift::Buffer, 3>& buffers) {
  for (std::uint32_t i = 0; i < 3; ++i) {
    if (buffers[i].size_bytes > largest_range_bytes_) {
      throw std::runtime_error("a tensor is too large for this device to bind in one piece");
    }
    const VkDescriptorBufferInfo range{std::bit_cast<VkBuffer>(buffers[i].handle),
                                       buffers[i].offset_bytes, buffers[i].size_bytes};
    const VkWriteDescriptorSet write{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                     .dstSet = set_,
                                     .dstBinding = i,
                                     .descriptorCount = 1,
                                     .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                     .pBufferInfo = &range};
    vkUpdateDescriptorSets(device_, 1, &write, 0, nullptr);
  }
  // The weights need no barrier, and no transfer of ownership.
  const VkCommandBufferBeginInfo begin{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  check(vkBeginCommandBuffer(commands_, &begin));
  vkCmdBindPipeline(commands_, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline_);
  vkCmdBindDescriptorSets(commands_, VK_PIPELINE_BIND_POINT_COMPUTE, layout_, 0, 1, &set_, 0,
                          nullptr);
  vkCmdPushConstants(commands_, layout_, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof matrix, &matrix);
  vkCmdDispatch(commands_, (matrix.rows + 63) / 64, 1, 1);
  check(vkEndCommandBuffer(commands_));

  const VkSubmitInfo submit{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                            .commandBufferCount = 1,
                            .pCommandBuffers = &commands_};
  const std::scoped_lock lock(*handles_.queue_mutex);
  check(vkQueueSubmit(static_cast<VkQueue>(handles_.queue), 1, &submit, VK_NULL_HANDLE));
  check(vkQueueWaitIdle(static_cast<VkQueue>(handles_.queue)));
}
