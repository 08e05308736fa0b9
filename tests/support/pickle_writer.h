// Each function returns the opcodes that push one value. Arguments that are values are opcodes too.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace tensorlift::test::pickled {

using Entries = std::vector<std::pair<std::string, std::string>>;

std::string text(const std::string& value);
std::string integer(std::uint64_t value);
std::string tuple(const std::vector<std::string>& items);
std::string list(const std::vector<std::string>& items);

// The keys are plain text.
std::string dict(const Entries& entries);

std::string global(const std::string& module, const std::string& name);
std::string call(const std::string& function, const std::vector<std::string>& arguments);

// A persistent id. Legacy files have a sixth field, `view`.
std::string storage(const std::string& torch_class, const std::string& key, std::uint64_t count,
                    const std::string& device = "cpu", const std::string& view = "");

// `dtype` is for those that have no storage class.
std::string tensor(const std::string& storage, std::uint64_t offset,
                   const std::vector<std::uint64_t>& shape,
                   const std::vector<std::uint64_t>& strides, const std::string& dtype = "");

// A complete pickle.
std::string whole(const std::string& value);

}  // namespace tensorlift::test::pickled
