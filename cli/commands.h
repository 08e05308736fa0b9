// The subcommands. Each prints its report to stdout, or throws.
#pragma once

#include <exception>
#include <string>
#include <vector>

#include "main.h"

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
  std::string format;
  std::vector<std::string> drop;
  std::string other;
  bool finite = false;
  bool packed = false;
  OpenUrl open_url;
};

// Thrown after a report whose finding makes the exit status 1.
struct Finding : std::exception {};

void inspect(const Arguments& arguments);
void load(const Arguments& arguments);
void verify(const Arguments& arguments);
void convert(const Arguments& arguments);
void diff(const Arguments& arguments);
void devices(const Arguments& arguments);

}  // namespace tensorlift::cli
