// A folder of DeepSpeed's ZeRO, stages 1 to 3, as the weights that its zero_to_fp32.py gives.
#pragma once

#include <string_view>

#include "formats/context.h"

namespace tensorlift {

// Whether it is named as one rank's share of the optimizer, which has the float32 weights.
bool is_zero_share(std::string_view name);

// The context's source is any of those.
void read_zero(const ReadContext& context);

}  // namespace tensorlift
