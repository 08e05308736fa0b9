// The opcodes of a pickle. Where it can, it keeps to those that torch's safe unpickler knows.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "pickle/graph.h"

namespace tensorlift::pickle {

class Emitter {
 public:
  void opcodes(std::string_view codes) { bytes_ += codes; }

  void integer(std::int64_t value);
  void string(std::string_view text);
  void integers(std::span<const std::int64_t> values);  // As a tuple.
  void global(const GlobalName& name);

  // A node that has no operands.
  void atom(const Graph& graph, NodeId node);

  // Notes the value on top of the stack, for `recall`.
  std::uint32_t remember();
  void recall(std::uint32_t number);

  std::string finish();

 private:
  template <class T>
  void put(char opcode, T value);
  void sized(char opcode, std::string_view text);
  void bytes(std::string_view data);

  std::string bytes_ = "\x80\x02";
  std::uint32_t remembered_ = 0;
  std::map<GlobalName, std::uint32_t> globals_;  // Their text must outlive this.
};

}  // namespace tensorlift::pickle
