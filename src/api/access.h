// Lets the command go between a checkpoint and its manifest.
#pragma once

#include "manifest/manifest.h"

namespace tensorlift {

struct CheckpointAccess {
  static Checkpoint of(std::shared_ptr<const Manifest> manifest) {
    return Checkpoint(std::move(manifest));
  }

  static const Manifest& manifest(const Checkpoint& checkpoint) { return *checkpoint.manifest_; }
};

}  // namespace tensorlift
