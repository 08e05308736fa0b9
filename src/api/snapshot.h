// Some of a checkpoint's tensors, held so that they can be read again much later.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "manifest/manifest.h"
#include "tensorlift/options.h"

namespace tensorlift {

// A dict of the tensors `names`, as their files hold them now. While it lives it preserves those
// files. A load from it that verifies gives today's bytes or throws: each tensor has a checksum,
// which is computed here where the file has none, and the files' dates do not count.
//
// It leaves out a tensor whose source cannot be preserved, that is not plain, that has gaps, or
// that is part of a compressed record. `options.progress` is called only so that it can cancel.
std::shared_ptr<const Manifest> snapshot_manifest(const Manifest& whole,
                                                  std::span<const std::string> names,
                                                  const TransferOptions& options);

}  // namespace tensorlift
