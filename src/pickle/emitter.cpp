#include "pickle/emitter.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/text.h"

namespace tensorlift::pickle {

template <class T>
void Emitter::put(char opcode, T value) {
  if (bytes_.size() > limits::kPickleBytes) {
    fail(ErrorKind::limit, "the pickle would be over the limit of {} bytes", limits::kPickleBytes);
  }
  bytes_ += opcode;
  bytes_.append(std::bit_cast<std::array<char, sizeof value>>(value).data(), sizeof value);
}

void Emitter::sized(char opcode, std::string_view text) {
  put(opcode, static_cast<std::uint32_t>(text.size()));
  bytes_ += text;
}

void Emitter::integer(std::int64_t value) {
  if (value == static_cast<std::int32_t>(value)) return put('J', static_cast<std::int32_t>(value));
  bytes_ += '\x8a';
  put(sizeof value, value);
}

void Emitter::string(std::string_view text) {
  sized('X', text);
}

void Emitter::integers(std::span<const std::int64_t> values) {
  bytes_ += '(';
  for (const std::int64_t value : values) integer(value);
  bytes_ += 't';
}

void Emitter::global(const GlobalName& name) {
  if (const auto known = globals_.find(name); known != globals_.end()) return recall(known->second);
  if (contains(name.name, ".") || contains(name.name, "\n") || contains(name.module, "\n")) {
    bytes_[1] = 4;  // Only that protocol looks up a class inside a class.
    string(name.module);
    string(name.name);
    bytes_ += '\x93';
  } else {
    bytes_ += fmt::format("c{}\n{}\n", name.module, name.name);
  }
  globals_[name] = remember();
}

// As protocol 2 spells them: _codecs.encode(text, "latin1").
void Emitter::bytes(std::string_view data) {
  std::string text;
  for (const char c : data) {
    const auto code = static_cast<unsigned char>(c);
    if (code >= 0x80) text += static_cast<char>(0xc0 | (code >> 6));
    text += static_cast<char>(code & (code >= 0x80 ? 0xbf : 0x7f));
  }
  global({"_codecs", "encode"});
  string(text);
  string("latin1");
  bytes_ += "\x86R";
}

void Emitter::atom(const Graph& graph, NodeId node) {
  const std::int64_t value = graph.value(node);
  const std::string_view text = has_text(graph.kind(node)) ? graph.text(node) : "";
  switch (graph.kind(node)) {
    case Kind::boolean: return opcodes(value != 0 ? "\x88" : "\x89");
    case Kind::integer: return integer(value);
    case Kind::real: {
      auto big_endian = std::bit_cast<std::array<char, sizeof value>>(value);
      std::ranges::reverse(big_endian);
      return put('G', big_endian);
    }
    case Kind::extension: return put('\x84', static_cast<std::int32_t>(value));
    case Kind::string: return string(text);
    case Kind::escaped_string: return opcodes(fmt::format("V{}\n", text));
    case Kind::python2_string:
      if (text.size() > 255) return sized('T', text);
      put('U', static_cast<std::uint8_t>(text.size()));
      return opcodes(text);
    case Kind::bytes: return bytes(text);
    case Kind::byte_array:
      global({"builtins", "bytearray"});
      bytes(text);
      return opcodes("\x85R");
    case Kind::binary_integer:
      if (text.size() > 255) return sized('\x8b', text);
      put('\x8a', static_cast<std::uint8_t>(text.size()));
      return opcodes(text);
    case Kind::decimal_integer: return opcodes(fmt::format("L{}\n", text));
    case Kind::list: return opcodes("]");
    case Kind::dict: return opcodes("}");
    case Kind::set: return opcodes("\x8f");
    default: return opcodes("N");
  }
}

std::uint32_t Emitter::remember() {
  put('r', remembered_);
  return remembered_++;
}

void Emitter::recall(std::uint32_t number) {
  put('j', number);
}

std::string Emitter::finish() {
  bytes_ += '.';
  return std::move(bytes_);
}

}  // namespace tensorlift::pickle
