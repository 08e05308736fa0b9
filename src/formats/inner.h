// Checkpoints inside a checkpoint: the files of its ranks, or torch.save archives within a file.
#pragma once

#include <memory>

#include "derived/assembled.h"
#include "formats/context.h"

namespace tensorlift {

// Reads the torch.save archive in that range, which is not deflated, into `manifest`, and returns
// its value. The storages' extents are in the range's source, which the caller keeps.
NodeId read_inner_zip(Manifest& manifest, const Extent& range, const OpenOptions& options);

// The tensor at `node`. Throws unless its bytes lie in the file as they would in memory.
const Dense& stored_tensor(const Manifest& manifest, NodeId node);

// That tensor as a box, in `record` if one is given for its storage.
StoredBox box_of(const Manifest& manifest, const Dense& dense, bool verify,
                 std::shared_ptr<CheckedRecord> record = nullptr);

}  // namespace tensorlift
