// Reads pickles, of protocols 0 to 5, without executing them.
#pragma once

#include "pickle/graph.h"
#include "source/cursor.h"

namespace tensorlift::pickle {

// Adds the pickle at `cursor` to `graph`, leaves the cursor just past it, and returns its value.
NodeId read(Cursor& cursor, Graph& graph);

}  // namespace tensorlift::pickle
