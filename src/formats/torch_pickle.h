// Finds the storages and the tensors that a torch pickle mentions.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "manifest/manifest.h"
#include "source/cursor.h"

namespace tensorlift {

// Reads a pickle of the zip or the legacy format into the manifest, and returns its value. Storages
// are added in order of first use, each with its size: the caller says where their bytes lie.
NodeId read_torch_pickle(Manifest& manifest, Cursor& cursor);

// Each reads one field that a format requires, or throws `corrupt` naming `what`.
std::uint64_t count_at(const pickle::Graph& graph, NodeId node, std::string_view what);
std::string key_at(const pickle::Graph& graph, NodeId node, std::string_view what);
DType storage_dtype_at(const pickle::Graph& graph, NodeId node);

}  // namespace tensorlift
