// What to tell a user whose load needs a device that is not here.
#pragma once

#include <string>
#include <vector>

namespace tensorlift {

// The end of the error, from "the file was saved from" on. `saved` are the file's device tags, and
// `present` the devices here: "cpu", then the others, the best first.
std::string absent_device_advice(const std::vector<std::string>& saved,
                                 const std::vector<std::string>& present);

}  // namespace tensorlift
