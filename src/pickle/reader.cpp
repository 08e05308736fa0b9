#include "pickle/reader.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/limits.h"
#include "base/text.h"
#include "pickle/census.h"
#include "pickle/cost_meter.h"
#include "pickle/memo.h"
#include "platform/number.h"

namespace tensorlift::pickle {
namespace {

// Named as in Python's pickletools, which documents them.
// clang-format off
enum class Op : std::uint8_t {
  mark = '(', stop = '.', pop = '0', pop_mark = '1', dup = '2', proto = 0x80, frame = 0x95,
  none = 'N', newtrue = 0x88, newfalse = 0x89, float_text = 'F', binfloat = 'G',
  int_text = 'I', long_text = 'L', binint = 'J', binint1 = 'K', binint2 = 'M',
  long1 = 0x8a, long4 = 0x8b,
  string = 'S', binstring = 'T', short_binstring = 'U',
  unicode = 'V', binunicode = 'X', short_binunicode = 0x8c, binunicode8 = 0x8d,
  binbytes = 'B', short_binbytes = 'C', binbytes8 = 0x8e, bytearray8 = 0x96,
  next_buffer = 0x97, readonly_buffer = 0x98,
  empty_tuple = ')', tuple = 't', tuple1 = 0x85, tuple2 = 0x86, tuple3 = 0x87,
  empty_list = ']', list = 'l', append = 'a', appends = 'e',
  empty_dict = '}', dict = 'd', setitem = 's', setitems = 'u',
  empty_set = 0x8f, additems = 0x90, frozenset = 0x91,
  get = 'g', binget = 'h', long_binget = 'j', put = 'p', binput = 'q', long_binput = 'r',
  memoize = 0x94,
  global = 'c', stack_global = 0x93, ext1 = 0x82, ext2 = 0x83, ext4 = 0x84,
  reduce = 'R', build = 'b', inst = 'i', obj = 'o', newobj = 0x81, newobj_ex = 0x92,
  persid = 'P', binpersid = 'Q',
};
// clang-format on

constexpr std::uint64_t kMaxLineBytes = std::uint64_t{1} << 20;

// Adds a pickle to a Graph, or to a Census.
template <class Target>
class Reader {
 public:
  Reader(Cursor& cursor, Target& graph)
      : cursor_(cursor), graph_(graph), start_(cursor.position()) {
    small_integers_.fill(kNone);
  }

  // Calls `after_step` after each opcode.
  template <class Callback>
  NodeId run(const Callback& after_step) {
    for (Op op = cursor_.take<Op>(); op != Op::stop; op = cursor_.take<Op>()) {
      step(op);
      check_size(0);
      after_step();
    }
    const NodeId result = pop();
    discard(stack_.size());
    return result;
  }

 private:
  using U8 = std::uint8_t;
  using U16 = std::uint16_t;
  using U32 = std::uint32_t;
  using U64 = std::uint64_t;

  void step(Op op) {
    switch (op) {
      case Op::proto: return check_protocol(cursor_.take<U8>());
      case Op::frame: return cursor_.skip(sizeof(U64), "the pickle");
      case Op::mark: return push_mark();
      case Op::pop: return discard(depth() == 0 ? pop_mark() : 1);
      case Op::pop_mark: return discard(pop_mark());
      case Op::dup: return push(top(1)[0]);

      case Op::none: return push_shared(none_, Kind::none, 0);
      case Op::newtrue: return push_boolean(true);
      case Op::newfalse: return push_boolean(false);
      case Op::binint: return push_integer(cursor_.take<std::int32_t>());
      case Op::binint1: return push_integer(cursor_.take<U8>());
      case Op::binint2: return push_integer(cursor_.take<U16>());
      case Op::long1: return push_binary_integer(counted<U8>());
      case Op::long4: return push_binary_integer(counted<U32>());
      case Op::int_text:
      case Op::long_text: return push_decimal_integer(line());
      case Op::binfloat: return push_big_endian_real(cursor_.take(sizeof(double)));
      case Op::float_text: return push_decimal_real(line());

      case Op::short_binunicode: return push_text(Kind::string, counted<U8>());
      case Op::binunicode: return push_text(Kind::string, counted<U32>());
      case Op::binunicode8: return push_text(Kind::string, counted<U64>());
      case Op::unicode: return push_text(Kind::escaped_string, line());
      case Op::short_binstring: return push_text(Kind::python2_string, counted<U8>());
      case Op::binstring: return push_text(Kind::python2_string, counted<U32>());
      case Op::string: return push_text(Kind::python2_string, unquote(line()));
      case Op::short_binbytes: return push_text(Kind::bytes, counted<U8>());
      case Op::binbytes: return push_text(Kind::bytes, counted<U32>());
      case Op::binbytes8: return push_text(Kind::bytes, counted<U64>());
      case Op::bytearray8: return push_text(Kind::byte_array, counted<U64>());
      case Op::next_buffer:
      case Op::readonly_buffer: malformed("it refers to buffers outside the file");

      case Op::empty_tuple: return push_shared(empty_tuple_, Kind::tuple, 0);
      case Op::tuple1: return combine(Kind::tuple, 1);
      case Op::tuple2: return combine(Kind::tuple, 2);
      case Op::tuple3: return combine(Kind::tuple, 3);
      case Op::tuple: return combine(Kind::tuple, pop_mark());
      case Op::frozenset: return combine(Kind::frozen_set, pop_mark());
      case Op::empty_list: return push(graph_.add_value(Kind::list));
      case Op::empty_dict: return push(graph_.add_value(Kind::dict));
      case Op::empty_set: return push(graph_.add_value(Kind::set));
      case Op::list: return push_filled(Kind::list, Kind::append);
      case Op::dict: return push_filled(Kind::dict, Kind::set_items);
      case Op::append: return edit(Kind::append, 1);
      case Op::appends: return edit(Kind::append, pop_mark());
      case Op::setitem: return edit(Kind::set_items, 2);
      case Op::setitems: return edit(Kind::set_items, pop_mark());
      case Op::additems: return edit(Kind::add, pop_mark());
      case Op::build: return edit(Kind::set_state, 1);

      case Op::binget: return recall(cursor_.take<U8>());
      case Op::long_binget: return recall(cursor_.take<U32>());
      case Op::get: return recall(decimal_index());
      case Op::binput: return remember(cursor_.take<U8>());
      case Op::long_binput: return remember(cursor_.take<U32>());
      case Op::put: return remember(decimal_index());
      case Op::memoize: return remember(memo_.size());

      case Op::global: return push_named_global();
      case Op::stack_global: return combine_global();
      case Op::ext1: return push(graph_.add_value(Kind::extension, cursor_.take<U8>()));
      case Op::ext2: return push(graph_.add_value(Kind::extension, cursor_.take<U16>()));
      case Op::ext4: return push(graph_.add_value(Kind::extension, cursor_.take<U32>()));
      case Op::reduce: return combine(Kind::call, 2);
      case Op::newobj: return combine(Kind::new_object, 2);
      case Op::newobj_ex: return combine(Kind::new_object, 3);
      case Op::inst: return combine_named_instance();
      case Op::obj: return combine_instance();
      case Op::persid: push_text(Kind::string, line()); return combine(Kind::persistent, 1);
      case Op::binpersid: return combine(Kind::persistent, 1);
      default: malformed(fmt::format("0x{:02x} is not an opcode", static_cast<unsigned>(op)));
    }
  }

  [[noreturn]] void malformed(std::string_view why) const {
    corrupt("the pickle is malformed at its byte {}: {}", cursor_.position() - start_, why);
  }

  void check_protocol(unsigned protocol) const {
    if (protocol > 5) malformed(fmt::format("protocol {} is unknown", protocol));
  }

  void check_size(U64 next_bytes) const {
    if (next_bytes > limits::kPickleBytes ||
        cursor_.position() - start_ > limits::kPickleBytes - next_bytes) {
      fail(ErrorKind::limit, "the pickle is over the limit of {} bytes", limits::kPickleBytes);
    }
  }

  // Arguments.

  template <class Length>
  std::string_view counted() {
    const U64 length = cursor_.take<Length>();
    check_size(length);
    return cursor_.take(length);
  }

  std::string_view line() { return cursor_.take_line(kMaxLineBytes); }

  U32 decimal_index() {
    const auto index = parse_number<U32>(line());
    if (!index) malformed("a memo index is not a number");
    return *index;
  }

  // Undoes Python 2's repr() of a string.
  std::string unquote(std::string_view text) const {
    if (text.size() < 2 || text.front() != text.back() || (text[0] != '\'' && text[0] != '"')) {
      malformed("a string lacks its quotes");
    }
    text = text.substr(1, text.size() - 2);
    std::string plain(take_until(text, '\\'));
    while (!text.empty()) {
      const std::size_t simple = std::string_view("nrt\\'\"").find(text[0]);
      const auto code = text[0] == 'x' && text.size() >= 3 ? parse_number<U8>(text.substr(1, 2), 16)
                                                           : std::nullopt;
      if (!code && simple == std::string_view::npos) malformed("a string has an unknown escape");
      plain += code ? static_cast<char>(*code) : "\n\r\t\\'\""[simple];
      text.remove_prefix(code ? 3 : 1);
      plain += take_until(text, '\\');
    }
    return plain;
  }

  // The stack.

  std::size_t depth() const { return stack_.size() - (marks_.empty() ? 0 : marks_.back()); }

  std::span<const NodeId> top(std::size_t count) const {
    if (count > depth()) malformed("an opcode lacks its operands");
    return std::span(stack_).last(count);
  }

  void push(NodeId node) {
    check_value_count(stack_.size());
    stack_.push_back(node);
  }

  NodeId pop() {
    const NodeId node = top(1)[0];
    stack_.pop_back();
    return node;
  }

  void push_mark() {
    check_value_count(marks_.size());
    marks_.push_back(static_cast<U32>(stack_.size()));
  }

  // Returns how many values lie above the mark.
  std::size_t pop_mark() {
    if (marks_.empty()) malformed("an opcode lacks its mark");
    const std::size_t count = depth();
    marks_.pop_back();
    return count;
  }

  void discard(std::size_t count) {
    for (; count > 0; --count, stack_.pop_back()) graph_.discard(stack_.back());
  }

  // The memo.

  void remember(U32 index) { memo_.set(index, top(1)[0]); }

  void recall(U32 index) {
    const NodeId node = memo_.get(index);
    if (node == kNone) malformed(fmt::format("memo entry {} was never set", index));
    push(node);
  }

  // Values.

  void push_shared(NodeId& shared, Kind kind, std::int64_t value) {
    if (shared == kNone) shared = graph_.add_value(kind, value);
    push(shared);
  }

  void push_boolean(bool value) {
    push_shared(value ? true_ : false_, Kind::boolean, value ? 1 : 0);
  }

  void push_integer(std::int64_t value) {
    const auto index = static_cast<U64>(value);
    if (index >= small_integers_.size()) return push(graph_.add_value(Kind::integer, value));
    push_shared(small_integers_[index], Kind::integer, value);
  }

  void push_binary_integer(std::string_view bytes) {
    if (bytes.size() > sizeof(U64)) return push_text(Kind::binary_integer, bytes);
    std::array<char, sizeof(U64)> wide{};
    if (!bytes.empty() && (bytes.back() & 0x80) != 0) wide.fill('\xff');
    std::ranges::copy(bytes, wide.begin());
    push_integer(std::bit_cast<std::int64_t>(wide));
  }

  void push_decimal_integer(std::string_view text) {
    if (text == "00" || text == "01") return push_boolean(text == "01");
    if (text.ends_with('L')) text.remove_suffix(1);
    if (const auto value = parse_number<std::int64_t>(text)) return push_integer(*value);
    const std::string_view digits = text.substr(text.starts_with('-') ? 1 : 0);
    if (digits.empty() || digits.find_first_not_of("0123456789") != std::string_view::npos) {
      malformed("an integer is not a number");
    }
    push_text(Kind::decimal_integer, text);
  }

  void push_big_endian_real(std::string_view bytes) {
    std::array<char, sizeof(double)> reversed{};
    std::ranges::reverse_copy(bytes, reversed.begin());
    push(graph_.add_value(Kind::real, std::bit_cast<std::int64_t>(reversed)));
  }

  void push_decimal_real(std::string_view text) {
    const std::optional<double> value = parse_real(text);
    if (!value) malformed("a float is not a number");
    push(graph_.add_value(Kind::real, std::bit_cast<std::int64_t>(*value)));
  }

  void push_text(Kind kind, std::string_view text) { push(graph_.add_text(kind, text)); }

  // Nodes with operands.

  void combine(Kind kind, std::size_t count) {
    const NodeId node = graph_.add_node(kind, top(count));
    stack_.resize(stack_.size() - count);
    push(node);
  }

  void edit(Kind kind, std::size_t count) {
    const auto operands = top(count + 1);
    if (kind == Kind::set_items && count % 2 != 0) malformed("a key lacks its value");
    const Kind target = graph_.kind(operands[0]);
    if (target < Kind::list || target == Kind::tuple || target == Kind::frozen_set ||
        (kind == Kind::set_state && target <= Kind::set)) {
      malformed("it changes a value that cannot change");
    }
    // So a plain container has no more edits than items, and listing it takes time in proportion.
    if (count != 0) graph_.add_edit(kind, operands[0], operands.subspan(1));
    stack_.resize(stack_.size() - count);
  }

  void push_filled(Kind container, Kind filling) {
    const std::size_t count = pop_mark();
    stack_.insert(stack_.end() - static_cast<std::ptrdiff_t>(count), graph_.add_value(container));
    edit(filling, count);
  }

  void push_named_global() {
    push_text(Kind::string, line());
    push_text(Kind::string, line());
    combine(Kind::global, 2);
  }

  void combine_global() {
    for (const NodeId part : top(2)) {
      if (graph_.kind(part) != Kind::string) malformed("the name of a global is not a string");
    }
    combine(Kind::global, 2);
  }

  void combine_named_instance() {
    combine(Kind::tuple, pop_mark());
    const NodeId arguments = pop();
    push_named_global();
    push(arguments);
    combine(Kind::instance, 2);
  }

  void combine_instance() {
    const std::size_t count = pop_mark();
    if (count == 0) malformed("an instance lacks its class");
    combine(Kind::tuple, count - 1);
    combine(Kind::instance, 2);
  }

  Cursor& cursor_;
  Target& graph_;
  U64 start_;
  std::vector<NodeId> stack_;
  std::vector<U32> marks_;
  Memo memo_;
  NodeId none_ = kNone;
  NodeId true_ = kNone;
  NodeId false_ = kNone;
  NodeId empty_tuple_ = kNone;
  std::array<NodeId, 256> small_integers_{};
};

}  // namespace

NodeId read(Cursor& cursor, Graph& graph) {
  // A long pickle is counted before much of it is stored, so that one over the limit is refused
  // cheaply. A state dict of 50,000 tensors is shorter than this, and is read once.
  constexpr std::uint64_t kUncountedOpcodes = std::uint64_t{1} << 21;
  Cursor second_pass = cursor.branch();
  const std::uint64_t start = cursor.position();
  const Graph::Counts before = graph.counts();
  CostMeter meter(graph);
  std::uint64_t opcodes = 0;
  return Reader(cursor, graph).run([&] {
    meter.charge(cursor.position() - start);
    if (++opcodes != kUncountedOpcodes) return;
    Census census(before);
    Reader(second_pass, census).run([] {});
  });
}

}  // namespace tensorlift::pickle
