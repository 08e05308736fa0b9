// safetensors: a length, a JSON header of that length, then the tensors back to back.
#pragma once

#include <string_view>

#include "formats/context.h"

namespace tensorlift {

bool looks_like_safetensors(std::string_view head);
void read_safetensors(const ReadContext& context);

}  // namespace tensorlift
