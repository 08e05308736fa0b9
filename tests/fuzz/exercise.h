// What every fuzz target does with its input.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace tensorlift::test {

// Which parser's corpus an input belongs in. The library recognises formats by content, so without
// this every target would drift to the same inputs.
enum class Family : std::uint8_t { zip, safetensors, legacy, gguf };

Family family_of(std::string_view bytes);

// Opens and lists the checkpoint, and if it is small, verifies and loads it. Aborts if the library
// breaks a promise, and lets any exception but Error escape.
void exercise(std::string_view bytes);

// A torch archive of the pickle, with records of the size that make_seeds.py gives most storages.
std::string archive_around(std::string_view pickle);

// The bytes of each file, by its name.
using Folder = std::map<std::string, std::string>;

// An input stands for several files: names and contents in turn, with a mark after each.
Folder unpack(std::string_view bytes);

// The same for a folder, which is opened through the file of that name.
void exercise(const Folder& folder, const std::string& name);

}  // namespace tensorlift::test
