// The subcommands. Each prints its report to stdout, or throws.
#pragma once

#include <string>
#include <vector>

namespace tensorlift::cli {

struct Arguments {
  std::string file;
  std::string variant;
  bool json = false;
  std::string device;
  std::vector<std::string> map;
  std::string dtype;
  std::vector<std::string> keys;
  std::string host_budget;
  bool no_verify = false;
  bool compare = false;
  std::string output;
  std::string key;
  std::string max_shard_size;
};

void inspect(const Arguments& arguments);
void load(const Arguments& arguments);
void verify(const Arguments& arguments);
void convert(const Arguments& arguments);
void devices(const Arguments& arguments);

}  // namespace tensorlift::cli
