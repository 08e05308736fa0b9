// Lays out a safetensors file.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "manifest/arrays.h"
#include "sink/output_file.h"

namespace tensorlift {

// A header counts float4 values, where torch counts pairs of them.
std::vector<std::int64_t> header_shape(DType dtype, std::span<const std::int64_t> shape);

// Writes the header of a safetensors file, and returns where each array's data belongs.
std::vector<std::uint64_t> write_safetensors_header(
    const OutputFile& file, std::span<const Array> arrays,
    const std::map<std::string, std::string>& metadata);

}  // namespace tensorlift
