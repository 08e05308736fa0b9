// llama.cpp's GGUF, in one file or split into several.
#pragma once

#include <string_view>

#include "formats/context.h"

namespace tensorlift {

bool looks_like_gguf(std::string_view head);
void read_gguf(const ReadContext& context);

}  // namespace tensorlift
