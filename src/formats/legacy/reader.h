// torch's format before 1.6: five pickles, then each storage as a count and its elements.
#pragma once

#include <string_view>

#include "formats/context.h"

namespace tensorlift {

bool looks_like_legacy(std::string_view head);
void read_legacy(const ReadContext& context);

}  // namespace tensorlift
