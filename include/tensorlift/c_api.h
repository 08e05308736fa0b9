/* The C interface, in the shared library tensorlift_c. It is C99, and no exception crosses it.
 *
 * Versions: functions and constants are only ever added, and structs only grow at their end. A
 * struct that you fill starts with `struct_size`: zero it, then set that to its sizeof. The library
 * owns the structs that it returns, so never copy one by value or make an array of them.
 *
 * Text is UTF-8. Any thread may call any function, several at once, except to free what another is
 * using. The functions that free take NULL. Callbacks must not unwind or jump through the library.
 */
#ifndef TENSORLIFT_C_API_H
#define TENSORLIFT_C_API_H

/* NOLINTBEGIN(modernize-*,performance-enum-size,readability-identifier-naming): this is C. */
#include <stddef.h>
#include <stdint.h>

#define TL_API_VERSION 3

#ifndef TL_API
#define TL_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The TL_API_VERSION of the library that is running. It serves programs of that and all earlier. */
TL_API uint32_t tl_api_version(void);

/* The release, such as "0.1.0". */
TL_API const char* tl_version(void);

/* Errors ---------------------------------------------------------------------------------------*/

typedef int32_t tl_status;

enum {
  TL_OK = 0,
  TL_IO = 1,               /* The system could not open or read a file. */
  TL_CORRUPT = 2,          /* The bytes are not a whole, undamaged checkpoint. */
  TL_UNSUPPORTED = 3,      /* A valid file or request that the library cannot serve. */
  TL_REFUSED = 4,          /* The file asks for something unsafe. */
  TL_LIMIT = 5,            /* The input is past a documented limit. */
  TL_UNAVAILABLE = 6,      /* The device is absent. */
  TL_DEVICE = 7,           /* The device or its driver failed. */
  TL_OUT_OF_MEMORY = 8,    /* The device or the host is full. */
  TL_INVALID_ARGUMENT = 9, /* The request is wrong. */
  TL_CANCELLED = 10,       /* The progress callback asked to stop. */
  TL_INTERNAL = 11         /* Any other failure. */
};

/* One printable line on this thread's latest failure. It lasts until the thread's next. */
TL_API const char* tl_last_error(void);

/* Devices --------------------------------------------------------------------------------------*/

typedef struct tl_device tl_device;

/* Memory on a device. This struct never grows. */
typedef struct tl_buffer {
  uint64_t handle;       /* An address, a VkBuffer, an ID3D12Resource*, or your device's choice. */
  uint64_t offset_bytes; /* Where it starts in `handle`. Zero on the CPU and on CUDA. */
  uint64_t size_bytes;
} tl_buffer;

/* A device of your own. A callback that fails returns a status, which the load then returns.
 * Several threads call at once, unless `caller_thread` is set. */
typedef struct tl_device_callbacks {
  size_t struct_size;
  const char* name;      /* As a map_location would spell it, such as "npu:0". It is copied. */
  void* user;            /* The first argument of every callback. */
  int32_t caller_thread; /* Nonzero: copy and wait only on the thread that called tl_load. */

  /* Copies to `offset` bytes past the buffer's start. With `wait`, it may only start the copy. */
  tl_status (*upload)(void* user, const tl_buffer* buffer, uint64_t offset, const void* data,
                      size_t size_bytes);

  /* The rest may be NULL. Without `allocate`, each load must supply buffers. */
  tl_status (*allocate)(void* user, uint64_t size_bytes, tl_buffer* buffer);
  void (*release)(void* user, const tl_buffer* buffer);
  tl_status (*download)(void* user, const tl_buffer* buffer, uint64_t offset, void* data,
                        size_t size_bytes);
  /* Blocks until every copy to or from this range of host memory is over. */
  tl_status (*wait)(void* user, void* staging, size_t size_bytes);
  /* Bracket the use of a page-aligned range of host memory for copies: pin it here. */
  tl_status (*register_staging)(void* user, void* staging, size_t size_bytes);
  void (*unregister_staging)(void* user, void* staging, size_t size_bytes);
  /* Words for the failure that a callback has just returned on this thread. */
  const char* (*describe_error)(void* user);
  /* Called once the device is freed and its last buffer is released. */
  void (*destroy)(void* user);
} tl_device_callbacks;

/* Calls `visit` for each device. For a back end that has none, `name` is the back end's,
 * `is_available` is zero, and `description` says why. */
TL_API tl_status tl_list_devices(void (*visit)(void* user, const char* name, int32_t is_available,
                                               const char* description, uint64_t memory_bytes),
                                 void* user);

/* Opens "cpu", "cuda:0", "vulkan", "d3d12:1" and so on. */
TL_API tl_status tl_device_open(const char* name, tl_device** device);

/* What other programs know "d3d12:`index`" by: its LUID, with the HighPart in the upper 32 bits,
 * and the device_id of ONNX Runtime's DirectML provider. Except on Windows, they are 0 and -1.
 * From version 3. */
TL_API tl_status tl_d3d12_adapter(int32_t index, uint64_t* luid, int32_t* onnxruntime_device_id);

/* Works on your ID3D12Device*, and on your ID3D12CommandQueue* or, given NULL, a copy queue of the
 * library's own. It holds references to both. */
TL_API tl_status tl_device_adopt_d3d12(void* d3d12_device, void* queue, tl_device** device);

/* A device of Vulkan 1.1 or later. Keep it alive until every tensor on it is freed, and leave the
 * queue to the library during a load or a read. */
typedef struct tl_vulkan_handles {
  size_t struct_size;
  void* instance;
  void* physical_device;
  void* device;
  void* queue;
  uint32_t queue_family;
  uint32_t buffer_usage;        /* VkBufferUsageFlags besides storage and transfer. */
  void* get_instance_proc_addr; /* NULL: that of the system's loader. */
  int32_t external_memory_host; /* Nonzero: VK_EXT_external_memory_host is enabled. */
  int32_t reserved;
} tl_vulkan_handles;

TL_API tl_status tl_device_adopt_vulkan(const tl_vulkan_handles* handles, tl_device** device);

/* After a failure, `destroy` is not called. */
TL_API tl_status tl_device_create(const tl_device_callbacks* callbacks, tl_device** device);

/* Tensors that are on the device keep it alive. */
TL_API void tl_device_free(tl_device* device);

/* Gives back what the library keeps between loads: pinned and other staging memory, streams, worker
 * threads, and its hold on GPUs that nothing else uses. From version 2. */
TL_API tl_status tl_empty_cache(void);

/* Checkpoints ----------------------------------------------------------------------------------*/

typedef struct tl_checkpoint tl_checkpoint;

/* A dense array. It lasts as long as the checkpoint or the weights that it came from. */
typedef struct tl_tensor {
  const char* name; /* Ends with a zero, and may hold others: it comes from the file. */
  size_t name_bytes;
  const char* dtype; /* torch's name, such as "bfloat16". */
  size_t element_bytes;
  size_t rank;
  const int64_t* shape;
  const int64_t* strides; /* In elements. */
  uint64_t offset;        /* In elements, from the start of its storage. */
  uint64_t size_bytes;    /* Of its elements, were they packed. */
  int64_t storage;        /* Equal for tensors that share one. -1 if it was saved without data. */
  int32_t is_lazy;        /* torch reads the stored values conjugated or negated. */
  const char* device;     /* Where it is, once loaded; before that, where it was saved from. */
  tl_buffer buffer;       /* Its whole storage, once loaded. */
} tl_tensor;

/* Opens a file, a shard index or a folder that holds one. It reads no tensor data. */
TL_API tl_status tl_checkpoint_open(const char* path, tl_checkpoint** checkpoint);

/* Opens a variant in a folder: "fp16" chooses model.fp16.safetensors, and so on. With NULL, it is
 * tl_checkpoint_open. From version 3. */
TL_API tl_status tl_checkpoint_open_variant(const char* path, const char* variant,
                                            tl_checkpoint** checkpoint);

/* The bytes must outlive the checkpoint. */
TL_API tl_status tl_checkpoint_open_memory(const void* data, size_t size_bytes,
                                           tl_checkpoint** checkpoint);

TL_API void tl_checkpoint_free(tl_checkpoint* checkpoint);

TL_API size_t tl_checkpoint_count(const tl_checkpoint* checkpoint);

/* In the file's order. NULL past the end. */
TL_API const tl_tensor* tl_checkpoint_tensor(const tl_checkpoint* checkpoint, size_t index);

/* Loading --------------------------------------------------------------------------------------*/

typedef struct tl_weights tl_weights;

/* Zero is every field's default. */
typedef struct tl_load_options {
  size_t struct_size;
  const char* map_location; /* Such as "cuda:0" or "cuda:1=cpu,vulkan". */
  /* Serves its own name in `map_location`. With no `map_location`, it takes every tensor. */
  tl_device* device;
  const char* dtype; /* Casts floating tensors: "float64", "float32", "float16", "bfloat16". */
  const char* const* keys; /* The names, or dotted prefixes, to load. */
  size_t key_count;
  uint64_t host_budget; /* RAM for staging, in bytes. 64 MiB by default. */
  uint32_t threads;
  int32_t skip_checksums;
  int32_t compare; /* Nonzero: read every buffer back, and compare it with the file. */

  void* user; /* The first argument of these two, which run on the calling thread. */
  /* Supplies the memory for a storage, given the first tensor that views it. It stays yours. */
  tl_status (*allocate)(void* user, const tl_tensor* tensor, uint64_t size_bytes,
                        tl_buffer* buffer);
  /* Return nonzero to cancel. */
  int32_t (*progress)(void* user, uint64_t done_bytes, uint64_t total_bytes);
} tl_load_options;

/* Blocks until every tensor is on its device. `options` may be NULL. After a failure, no copy is
 * in flight and the library's buffers are released. The weights outlive the checkpoint. */
TL_API tl_status tl_load(const tl_checkpoint* checkpoint, const tl_load_options* options,
                         tl_weights** weights);

TL_API void tl_weights_free(tl_weights* weights);

TL_API size_t tl_weights_count(const tl_weights* weights);

/* Each gives NULL if there is no such tensor. */
TL_API const tl_tensor* tl_weights_tensor(const tl_weights* weights, size_t index);
TL_API const tl_tensor* tl_weights_find(const tl_weights* weights, const char* name);

/* The tensors in which `dtype` made a finite value infinite. NULL past the last. From version 3. */
TL_API const tl_tensor* tl_weights_overflowed(const tl_weights* weights, size_t index);

/* Copies bytes of a loaded tensor's buffer to the host. */
TL_API tl_status tl_tensor_read(const tl_tensor* tensor, uint64_t offset, void* data,
                                size_t size_bytes);

/* Exports a loaded CPU or CUDA tensor as DLPack 1.1. It shares the memory, and keeps the library's
 * buffer alive until its `deleter` is called. */
struct DLManagedTensorVersioned;
TL_API tl_status tl_tensor_to_dlpack(const tl_tensor* tensor,
                                     struct DLManagedTensorVersioned** exported);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-*,performance-enum-size,readability-identifier-naming) */
#endif
