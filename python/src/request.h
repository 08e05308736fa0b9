// One load in progress. Python takes it through its stages: select, place, lay out, fill, build.
#pragma once

#include <vector>

#include "bindings.h"
#include "placement/layout.h"

namespace tensorlift::python {

struct Request {
  std::shared_ptr<const Manifest> manifest;
  Selection selection;
  std::vector<NodeId> results;  // What `build` returns.
  Destinations destinations{};
  Layout layout{};

  std::uint32_t block_of(std::uint32_t reference) const {
    return layout.of_reference.at(selection.position_of(reference));
  }
};

// Makes the Python objects of the selected nodes, and returns those of `request.results`. Whatever
// is not a plain value or container is left to `builder`: see Builder in _builder.py. `wholes[i]`
// is the finished sole tensor of block `i`, or None.
nb::list build(const Request& request, nb::handle builder, const nb::list& wholes);

// (reference, dtype, offset, shape, strides, requires_grad)
nb::object dense_fields(const Manifest& manifest, const Dense& dense);

}  // namespace tensorlift::python
