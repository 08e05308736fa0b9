// For processors with no vector code of the project's own: the compiler's does all of a cast.
#include "transfer/cast.h"

namespace tensorlift {

CastFront cast_front_to_bfloat16(std::span<const std::byte> /*in*/, std::byte* /*out*/) {
  return {};
}

}  // namespace tensorlift
