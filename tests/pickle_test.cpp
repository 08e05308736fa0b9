// The pickle reader's opcodes and limits. Python's pickletools documents the opcodes.
#include <bit>

#include "base/limits.h"
#include "pickle/reader.h"
#include "support/checks.h"
#include "support/pickle_writer.h"

namespace tensorlift::test {
namespace {

using namespace std::string_literals;
using pickle::Kind;
using pickle::NodeId;

struct Unpickled {
  explicit Unpickled(const std::string& bytes) {
    Cursor cursor(bytes, "the pickle");
    root = pickle::read(cursor, graph);
    end = cursor.position();
  }

  // In Python's notation, roughly. Not for cycles.
  std::string show(NodeId node) const {
    std::string text = show_value(node);
    if (graph.state(node) != kNone) text += " with " + show(graph.state(node));
    return text;
  }

  std::string show_items(NodeId node) const {
    std::string text;
    for (const pickle::Item& item : graph.items(node)) {
      text += (text.empty() ? "" : ", ") + (item.key == kNone ? "" : show(item.key) + ": ");
      text += show(item.value);
    }
    return text;
  }

  std::string show_operands(NodeId node) const {
    std::string text;
    for (const NodeId operand : graph.operands(node)) text += " " + show(operand);
    return text;
  }

  std::string show_value(NodeId node) const {
    const std::int64_t value = graph.value(node);
    const std::string text(has_text(graph.kind(node)) ? graph.text(node) : "");
    switch (graph.kind(node)) {
      case Kind::none: return "None";
      case Kind::boolean: return value != 0 ? "True" : "False";
      case Kind::integer: return std::to_string(value);
      case Kind::real: return std::to_string(std::bit_cast<double>(value));
      case Kind::extension: return "extension " + std::to_string(value);
      case Kind::string: return "'" + text + "'";
      case Kind::escaped_string: return "escaped " + text;
      case Kind::python2_string: return "str " + text;
      case Kind::bytes: return "bytes " + text;
      case Kind::byte_array: return "bytearray " + text;
      case Kind::binary_integer: return "binary " + text;
      case Kind::decimal_integer: return "decimal " + text;
      case Kind::list: return "[" + show_items(node) + "]";
      case Kind::dict:
      case Kind::set: return "{" + show_items(node) + "}";
      case Kind::tuple: return "(" + show_items(node) + ")";
      case Kind::frozen_set: return "frozenset" + show_operands(node);
      case Kind::global: return "global" + show_operands(node);
      case Kind::call: return "call" + show_operands(node);
      case Kind::new_object: return "new" + show_operands(node);
      case Kind::instance: return "instance" + show_operands(node);
      case Kind::persistent: return "persistent" + show_operands(node);
      default: return "not a value";
    }
  }

  pickle::Graph graph;
  NodeId root = kNone;
  std::uint64_t end = 0;
};

// Takes pairs of opcodes and the value that they make. Every shorter pickle must be an error.
void expect_values(const pickled::Entries& cases) {
  for (const auto& entry : cases) {
    const std::string& opcodes = entry.first;
    SCOPED_TRACE(testing::PrintToString(opcodes));
    const Unpickled result(opcodes + ".what follows");
    EXPECT_EQ(result.show(result.root), entry.second);
    EXPECT_EQ(result.end, opcodes.size() + 1);
    for (std::size_t size = 0; size <= opcodes.size(); ++size) {
      EXPECT_ERROR(Unpickled(opcodes.substr(0, size)), corrupt) << "cut at " << size;
    }
  }
}

std::string repeated(const std::string& text, std::size_t count) {
  std::string all;
  while (count-- > 0) all += text;
  return all;
}

TEST(Pickle, Numbers) {
  expect_values({
      {"N", "None"},
      {"\x88", "True"},
      {"\x89", "False"},
      {"I01\n", "True"},
      {"I00\n", "False"},
      {"I1\n", "1"},
      {"I-7\n", "-7"},
      {"L9223372036854775807L\n", "9223372036854775807"},
      {"L9223372036854775808L\n", "decimal 9223372036854775808"},
      {"K\xff", "255"},
      {"M\xff\xff", "65535"},
      {"J\xfe\xff\xff\xff", "-2"},
      {"\x8a\0"s, "0"},
      {"\x8a\1\x80", "-128"},
      {"\x8a\2\x80\0"s, "128"},
      {"\x8a\10\0\0\0\0\0\0\0\x80"s, "-9223372036854775808"},
      {"\x8b\11\0\0\0nine long"s, "binary nine long"},
      {"F-1.5e1\n", "-15.000000"},
      {"Finf\n", "inf"},
      {"G\x3f\xf8\0\0\0\0\0\0"s, "1.500000"},
  });
}

TEST(Pickle, Text) {
  const std::string four = little_endian(2, 4) + "hi";
  const std::string eight = little_endian(2, 8) + "hi";
  expect_values({
      {"\x8c\2hi", "'hi'"},
      {"X" + four, "'hi'"},
      {"\x8d" + eight, "'hi'"},
      {"V\\u20ac\n", "escaped \\u20ac"},
      {"U\2hi", "str hi"},
      {"T" + four, "str hi"},
      {"S'a\\n\\\\\\'\\xe9z'\n", "str a\n\\'\xe9z"},
      {"S\"it's\"\n", "str it's"},
      {"C\2hi", "bytes hi"},
      {"B" + four, "bytes hi"},
      {"\x8e" + eight, "bytes hi"},
      {"\x96" + eight, "bytearray hi"},
  });
}

TEST(Pickle, Containers) {
  expect_values({
      {")", "()"},
      {"K\1\x85", "(1)"},
      {"K\1K\2\x86", "(1, 2)"},
      {"K\1K\2K\3\x87", "(1, 2, 3)"},
      {"(K\1(K\2tt", "(1, (2))"},
      {"(K\1lK\2a(K\3K\4e", "[1, 2, 3, 4]"},
      {"](e", "[]"},
      {"(K\1NdK\2Ns(K\3Nu", "{1: None, 2: None, 3: None}"},
      {"}", "{}"},
      {"\x8f(K\1K\2\x90", "{1, 2}"},
      {"(K\1K\2\x91", "frozenset 1 2"},
  });
}

TEST(Pickle, ObjectsAreDescribedAndNeverMade) {
  expect_values({
      {"cm\nf\nK\1\x85R", "call global 'm' 'f' (1)"},
      {"\x8c\1m\x8c\1f\x93", "global 'm' 'f'"},
      {"cm\nC\n)\x81K\1b", "new global 'm' 'C' () with 1"},
      {"cm\nC\n)}\x92", "new global 'm' 'C' () {}"},
      {"(K\1im\nC\n", "instance global 'm' 'C' (1)"},
      {"(cm\nC\nK\1o", "instance global 'm' 'C' (1)"},
      {"Pkey\n", "persistent 'key'"},
      {"K\1Q", "persistent 1"},
      {"\x82\1", "extension 1"},
      {"\x83\1\1", "extension 257"},
      {"\x84\1\1\1\1", "extension 16843009"},
  });
}

TEST(Pickle, TheStackAndTheMemo) {
  expect_values({
      {"\x80\5\x95" + little_endian(2, 8) + "N", "None"},
      {"K\1K\2"
       "0",
       "1"},
      {"K\1(0", "1"},
      {"K\1(NN1", "1"},
      {"K\1"
       "2\x86",
       "(1, 1)"},
      {"K\7p5\ng5\n\x86", "(7, 7)"},
      {"K\7q\1K\10q\1h\1\x87", "(7, 8, 8)"},
      {"K\7r\xfe\xff\xff\xffj\xfe\xff\xff\xff\x86", "(7, 7)"},
      {"K\7\x94K\10\x94h\0\x87"s, "(7, 8, 7)"},
  });
}

TEST(Pickle, KeepsCycles) {
  const Unpickled result("]q\1h\1a.");
  EXPECT_EQ(result.graph.items(result.root).at(0).value, result.root);
}

TEST(Pickle, RefusesMalformedOpcodes) {
  const pickled::Entries cases = {
      {"", "operands"},         {"N\x86", "operands"},    {"N(\x85", "operands"},
      {"Nt", "mark"},           {"\xff", "opcode"},       {"\x80\6N", "protocol 6"},
      {"h\1", "never set"},     {"Npx\n", "memo index"},  {"}(Nu", "lacks its value"},
      {")Na", "cannot change"}, {"NNb", "cannot change"}, {"NN\x93", "not a string"},
      {"(o", "class"},          {"I1x\n", "integer"},     {"F1x\n", "float"},
      {"Sabc\n", "quotes"},     {"S'\\x1'\n", "escape"},  {"\x97", "buffers"},
  };
  for (const auto& entry : cases) EXPECT_ERROR(Unpickled(entry.first + "."), corrupt, entry.second);
}

TEST(PickleLimits, AStatedLengthIsCheckedBeforeItIsAllocated) {
  EXPECT_ERROR(Unpickled("\x8e" + little_endian(limits::kPickleBytes, 8)), limit);
  EXPECT_ERROR(Unpickled("\x8e" + little_endian(~std::uint64_t{0}, 8)), limit);
  EXPECT_ERROR(Unpickled("\x8e" + little_endian(limits::kPickleBytes / 2, 8)), corrupt);
}

TEST(PickleLimits, TupleDepth) {
  const std::string deepest = "N" + repeated("\x85", limits::kTupleDepth);
  EXPECT_EQ(Unpickled(deepest + ".").end, deepest.size() + 1);
  EXPECT_ERROR(Unpickled(deepest + "\x85."), limit, "nest");
}

TEST(PickleLimits, ValueCount) {
  EXPECT_FALSE(error_of([] { pickle::check_value_count(limits::kPickleValues - 1); }));
  EXPECT_ERROR(pickle::check_value_count(limits::kPickleValues + 1), limit);
}

TEST(PickleLimits, AKeyThatTakesForeverToHash) {
  const std::string doubling = "N" + repeated("2\x86", 60);
  EXPECT_FALSE(error_of([&] { Unpickled("}N" + doubling + "s."); }));
  EXPECT_ERROR(Unpickled("}" + doubling + "Ns."), limit, "reuses");
}

TEST(PickleLimits, ALargeListThatIsCopiedOverAndOver) {
  const std::string setup = "cbuiltins\nset\nq\1](" + repeated("N", 10'000) + "e\x85q\2";
  EXPECT_FALSE(error_of([&] { Unpickled(setup + repeated("h\1h\2R", 10) + "."); }));
  EXPECT_ERROR(Unpickled(setup + repeated("h\1h\2R", 10'000) + "."), limit, "reuses");
}

TEST(PickleLimits, DeepListsOverflowNoStack) {
  const auto nested = [](std::size_t depth) {
    const std::string tensor = pickled::tensor(pickled::storage("FloatStorage", "0", 1), 0, {}, {});
    const std::string value = repeated("]", depth) + tensor + repeated("a", depth);
    return open_bytes(write_zip(torch_members(value, {noise(4)})));
  };
  EXPECT_TRUE(holds(nested(2000).load(), {{"0" + repeated(".0", 1999), noise(4)}}));
  EXPECT_ERROR(nested(200'000).tensors(), limit, kFileName, "names");
}

}  // namespace
}  // namespace tensorlift::test
