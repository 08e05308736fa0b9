// One load in progress. Python takes it through its stages: select, place, lay out, fill, build.
#pragma once

#include <vector>

#include "bindings.h"
#include "placement/layout.h"

namespace tensorlift::python {

using Ids = std::vector<std::uint32_t>;

struct Request {
  std::shared_ptr<const Manifest> manifest;
  Selection selection;
  std::vector<NodeId> results;  // What `build` returns.
  Ids plain{};                  // For `Request.plain`: the tensor of each name, or kNone.
  Destinations destinations{};
  Layout layout{};
  std::vector<std::string> overflowed{};  // Names that Python has yet to take.

  std::uint32_t block_of(std::uint32_t reference) const {
    return layout.of_reference.at(selection.position_of(reference));
  }
};

// A tensor whose values are just its elements in a storage.
struct PlainTensor {
  PlainTensor(const Manifest& manifest, const Dense& saved)
      : dense(saved),
        shape(to_tuple(manifest.shape(saved))),
        strides(to_tuple(manifest.strides(saved))) {}

  Dense dense;
  Sizes shape;
  Sizes strides;
};

// Runs a stage without the GIL, and names the file in its errors.
template <class Work>
auto stage(const Manifest& manifest, const Work& work) {
  return without_gil([&] { return naming_file(manifest.name, work); });
}

// Makes the Python objects of the selected nodes, and returns those of `request.results`. Whatever
// is not a plain value or container is left to `builder`: see Builder in _objects/builder.py.
// `finished[i]` is the sole tensor of block `i`, ready to be returned, or None.
List<nb::any> build(const Request& request, nb::handle builder, const List<nb::any>& finished);

// Adds the methods that lay out, map and fill the blocks.
void bind_blocks(nb::module_& module, nb::class_<Request>& request);

}  // namespace tensorlift::python
