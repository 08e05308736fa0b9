// A folder of torch.distributed.checkpoint, by way of its `.metadata`.
#pragma once

#include <string_view>

#include "formats/context.h"

namespace tensorlift {

bool looks_like_dcp(std::string_view head);
void read_dcp(const ReadContext& context);

}  // namespace tensorlift
