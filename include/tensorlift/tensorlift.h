// All of the public interface.
#pragma once

#include <string_view>

#include "tensorlift/checkpoint.h"
#include "tensorlift/device.h"
#include "tensorlift/dlpack.h"
#include "tensorlift/dtype.h"
#include "tensorlift/error.h"
#include "tensorlift/map_location.h"
#include "tensorlift/options.h"
#include "tensorlift/source.h"

namespace tensorlift {

// The library's version, such as "0.1.0".
std::string_view version();

}  // namespace tensorlift
