// Lets a command clean up before Ctrl-C ends it.
#pragma once

#include "tensorlift/options.h"

namespace tensorlift::cli {

// While one lives, a first SIGINT or SIGTERM is only noted. Its destructor then ends the process by
// that signal, so what is declared after it has been destroyed by then.
class Interruption {
 public:
  Interruption();
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption();

  // `report`, which may be empty, made to cancel its transfer once a signal has come.
  static ProgressFn cancelling(ProgressFn report);
};

}  // namespace tensorlift::cli
