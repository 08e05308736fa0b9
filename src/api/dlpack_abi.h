// The layout of DLPack 1.1's structs. Debian packages only a header from before version 1.
#pragma once

#include <cstdint>

#include "tensorlift/checkpoint.h"

namespace tensorlift::dlpack {

struct Place {
  std::int32_t type;  // 1 for the CPU, 2 for CUDA.
  std::int32_t index;
};

struct Element {
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
};

struct View {
  void* data;
  Place place;
  std::int32_t rank;
  Element element;
  std::int64_t* shape;
  std::int64_t* strides;
  std::uint64_t offset_bytes;
};

struct Unversioned {
  View view;
  void* owner;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  std::uint32_t major = 1;
  std::uint32_t minor = 1;
  void* owner;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  View view;
};

// Each throws `unsupported`.
Place place_of(const Tensor& tensor);
Element element_of(DType dtype);

}  // namespace tensorlift::dlpack
