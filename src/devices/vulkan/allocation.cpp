#include "devices/vulkan/allocation.h"

#include <exception>

#include "base/fail.h"

namespace tensorlift::vulkan {
namespace {

constexpr auto kHostPages = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;

void check_size(const Context& context, std::uint64_t size_bytes) {
  if (size_bytes <= context.adapter.largest_bytes) return;
  context.out_of_memory(size_bytes,
                        fmt::format("its largest buffer has {}", context.adapter.largest_bytes));
}

Owned<VkBuffer> create_buffer(Context& context, const Request& request) {
  check_size(context, request.size_bytes);
  auto external =
      blank<VkExternalMemoryBufferCreateInfo>(VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO);
  external.handleTypes = kHostPages;
  auto info = blank<VkBufferCreateInfo>(VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO);
  info.pNext = request.host_pages != nullptr ? &external : nullptr;
  info.size = request.size_bytes;
  info.usage = request.usage;
  // Exclusive sharing would need a release here and an acquire by the caller, for every tensor.
  const std::vector<std::uint32_t>& families = context.adapter.families;
  if (request.every_family && families.size() > 1) {
    info.sharingMode = VK_SHARING_MODE_CONCURRENT;
    info.queueFamilyIndexCount = static_cast<std::uint32_t>(families.size());
    info.pQueueFamilyIndices = families.data();
  }
  return context.make<VkBuffer>(context.api.vkCreateBuffer, context.api.vkDestroyBuffer, info,
                                "create a buffer");
}

std::uint32_t importing_types(Context& context, void* host_pages) {
  auto properties =
      blank<VkMemoryHostPointerPropertiesEXT>(VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT);
  context.check(context.api.vkGetMemoryHostPointerPropertiesEXT(context.device, kHostPages,
                                                                host_pages, &properties),
                "import host memory");
  return properties.memoryTypeBits;
}

}  // namespace

Allocation::Allocation(Context& context, const Request& request)
    : context_(context), buffer_(create_buffer(context, request)) {
  allocate(request);
  const VkResult result = context.api.vkBindBufferMemory(context.device, buffer(), memory_, 0);
  if (result == VK_SUCCESS) return;
  context.release(memory_, type_, memory_bytes_);
  context.check(result, "bind memory");
}

Allocation::~Allocation() {
  context_.release(memory_, type_, memory_bytes_);
}

void Allocation::allocate(const Request& request) {
  VkMemoryRequirements needs{};
  context_.api.vkGetBufferMemoryRequirements(context_.device, buffer(), &needs);
  check_size(context_, needs.size);
  auto info = blank<VkMemoryAllocateInfo>(VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO);
  info.allocationSize = memory_bytes_ = needs.size;
  auto addressed = blank<VkMemoryAllocateFlagsInfo>(VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO);
  addressed.flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT;
  auto imported = blank<VkImportMemoryHostPointerInfoEXT>(
      VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT);
  imported.handleType = kHostPages;
  imported.pHostPointer = request.host_pages;
  if (request.host_pages != nullptr) {
    info.pNext = &imported;
    const bool fits = needs.size == request.size_bytes;
    needs.memoryTypeBits &= fits ? importing_types(context_, request.host_pages) : 0;
  } else if ((request.usage & VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT) != 0) {
    info.pNext = &addressed;
  }
  std::exception_ptr first_error;
  for (const std::uint32_t type : request.types) {
    if ((needs.memoryTypeBits >> type & 1U) == 0) continue;
    info.memoryTypeIndex = type_ = type;
    try {
      memory_ = context_.allocate(info);
      return;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::out_of_memory) throw;
      if (!first_error) first_error = std::current_exception();
    }
  }
  if (first_error) std::rethrow_exception(first_error);
  fail(ErrorKind::device, "{} has no type of memory for such a buffer", context_.adapter.name);
}

bool Allocation::is_coherent() const {
  return context_.adapter.type_has(type_, VK_MEMORY_PROPERTY_HOST_COHERENT_BIT);
}

std::byte* Allocation::map() {
  void* address = nullptr;
  context_.check(context_.api.vkMapMemory(context_.device, memory_, 0, VK_WHOLE_SIZE, 0, &address),
                 "map memory");
  return static_cast<std::byte*>(address);
}

// The whole of an allocation is valid whatever the device's nonCoherentAtomSize.
VkMappedMemoryRange Allocation::whole_range() const {
  auto range = blank<VkMappedMemoryRange>(VK_STRUCTURE_TYPE_MAPPED_MEMORY_RANGE);
  range.memory = memory_;
  range.size = VK_WHOLE_SIZE;
  return range;
}

void Allocation::flush() {
  if (is_coherent()) return;
  const VkMappedMemoryRange range = whole_range();
  context_.check(context_.api.vkFlushMappedMemoryRanges(context_.device, 1, &range),
                 "flush memory");
}

void Allocation::invalidate() {
  if (is_coherent()) return;
  const VkMappedMemoryRange range = whole_range();
  context_.check(context_.api.vkInvalidateMappedMemoryRanges(context_.device, 1, &range),
                 "invalidate memory");
}

}  // namespace tensorlift::vulkan
