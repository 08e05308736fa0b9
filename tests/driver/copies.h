// Checks copies, and queues them. The caller holds the machine's lock.
//
// Pageable memory is treated as by a real driver: a source is read during the call, and a
// destination is written before it returns, which waits for the stream.
#pragma once

#include "driver/machine.h"

namespace substitute {

struct Copy {
  Address to;
  Address from;
  std::size_t size_bytes;
};

enum class Direction : std::uint8_t { to_device, to_host, by_address };

// The arguments of cuMemcpyBatchAsync.
struct Batch {
  const Address* to;
  const Address* from;
  const std::size_t* sizes;
  std::size_t count;
  const CopyAttributes* attributes;
  const std::size_t* attribute_starts;
  std::size_t attribute_count;
};

Result enqueue_copy(const Copy& copy, Direction direction, Handle handle);

// Queues all or none. Sets `failed_index` if one copy is to blame.
Result enqueue_batch(const Batch& batch, std::size_t& failed_index, Handle handle);

}  // namespace substitute
