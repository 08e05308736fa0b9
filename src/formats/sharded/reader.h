// A JSON index whose `weight_map` says which of its sibling files holds each tensor.
#pragma once

#include <string_view>

#include "formats/context.h"

namespace tensorlift {

bool looks_like_sharded(std::string_view head);
void read_sharded(const ReadContext& context);

}  // namespace tensorlift
