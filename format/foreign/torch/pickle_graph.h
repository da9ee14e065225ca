// A pickle between its opcodes and its Value: objects that may share parts and form cycles.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "format/foreign/torch/pickle.h"

namespace ckpt::foreign {

// clang-format off
enum class Op : std::uint8_t {
  mark = '(', stop = '.', pop = '0', pop_mark = '1', dup = '2', binbytes = 'B', short_binbytes = 'C', binfloat = 'G',
  binint = 'J', binint1 = 'K', binint2 = 'M', none = 'N', binpersid = 'Q', reduce = 'R', binstring = 'T',
  short_binstring = 'U', binunicode = 'X', append = 'a', build = 'b', global = 'c', appends = 'e', binget = 'h',
  long_binget = 'j', binput = 'q', long_binput = 'r', setitem = 's', tuple = 't', setitems = 'u', empty_dict = '}',
  empty_list = ']', empty_tuple = ')', proto = 0x80, newobj = 0x81, tuple1 = 0x85, tuple2 = 0x86, tuple3 = 0x87,
  newtrue = 0x88, newfalse = 0x89, long1 = 0x8a, long4 = 0x8b, short_binunicode = 0x8c, binunicode8 = 0x8d,
  binbytes8 = 0x8e, empty_set = 0x8f, additems = 0x90, frozenset = 0x91, newobj_ex = 0x92, stack_global = 0x93,
  memoize = 0x94, frame = 0x95, bytearray8 = 0x96,
};
// clang-format on

using NodeId = std::uint32_t;

struct Node {
  enum class Kind : std::uint8_t { leaf, list, tuple, dict, set, call, create, persistent };

  Kind kind = Kind::leaf;
  std::uint32_t index = 0;  // in Graph::leaves for a leaf, else in Graph::links
};

struct Links {
  std::vector<NodeId> items;    // of a list, a tuple or a set, or appended to an object
  std::vector<NodeId> entries;  // key, value, key, value, ...
  NodeId callable = 0;          // or the id of a persistent
  NodeId arguments = 0;
  std::optional<NodeId> state;
};

struct Graph {
  std::vector<Node> nodes;
  std::deque<Value> leaves;
  std::deque<Links> links;
  NodeId root = 0;
  std::uint64_t pickle_bytes = 0;
};

[[nodiscard]] Result<Graph> read_graph(Cursor& cursor);

}  // namespace ckpt::foreign
