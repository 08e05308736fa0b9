// torch's first format: a tar archive with the members `storages`, `tensors` and `pickle`.
#pragma once

#include <string_view>

#include "formats/context.h"

namespace tensorlift {

bool looks_like_tar(std::string_view head);
void read_tar(const ReadContext& context);

}  // namespace tensorlift
