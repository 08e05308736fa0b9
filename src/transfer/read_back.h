// Reading a buffer back on the calling thread, with no ring.
#pragma once

#include "transfer/staging_pool.h"

namespace tensorlift {

// Blocks until `slot` has the bytes.
void download(Device& device, BorrowedStaging& slot, const Copy& copy);

}  // namespace tensorlift
