"""All that differs between operating systems, as `system`."""

import sys

from ... import _native

if sys.platform == "win32":
    from . import windows as system
elif _native.PLATFORM == "linux":
    from . import linux as system
else:
    from . import posix as system  # type: ignore[no-redef]

__all__ = ["system"]
