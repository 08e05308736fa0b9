"""The test device: builds device.cpp on first use and plugs it into torch as PrivateUse1.

torch has one PrivateUse1 slot and never frees it, so a process holds one kind for good.
"""

import ctypes
import dataclasses
import functools
import hashlib
import tempfile
import types
from pathlib import Path

import torch

DEVICE_COUNT = 2
UNLIMITED = 2**63 - 1
LOOKALIKE_FOLDER = Path(__file__).parent.with_name("lookalike")
_VIEWS = ("alias", "copy", "none")


@dataclasses.dataclass(frozen=True)
class Kind:
    has_storage: bool
    views: str = "alias"
    backend: str = "privateuseone"
    is_directml: bool = False


KINDS = {
    "storage": Kind(has_storage=True),
    "renamed": Kind(has_storage=True, backend="npu"),
    "opaque": Kind(has_storage=False),
    "copying": Kind(has_storage=False, views="copy"),
    "viewless": Kind(has_storage=False, views="none", backend="slab"),
    "directml": Kind(has_storage=False, is_directml=True),
}
WITH_STORAGE = tuple(name for name, kind in KINDS.items() if kind.has_storage)
WITHOUT_STORAGE = tuple(name for name, kind in KINDS.items() if not kind.has_storage)
WITH_ALIASING_VIEWS = tuple(name for name, kind in KINDS.items() if kind.views == "alias")
WITH_EVERY_DTYPE = tuple(name for name, kind in KINDS.items() if not kind.is_directml)


class Panel(ctypes.Structure):
    """The device's settings and counters, over both indices. Mirrors Panel in device.cpp."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "has_storage",
            "views",
            "is_directml",
            "capacity_bytes",
            "failing_copy",
            "copies",
            "uploaded_bytes",
            "live_bytes",
            "peak_bytes",
            "queued_bytes",
            "peak_queued_bytes",
            "is_foreign",
        )
    )

    def reset(self):
        """Lifts the faults and restarts the counters."""
        self.capacity_bytes = UNLIMITED
        self.failing_copy = self.copies = self.uploaded_bytes = self.is_foreign = 0
        self.peak_queued_bytes = self.queued_bytes = 0
        self.peak_bytes = self.live_bytes


@functools.cache
def _library():
    from torch.utils import cpp_extension  # Importing it can initialise CUDA.

    source = Path(__file__).with_name("device.cpp")
    code = source.read_bytes() + source.with_name("operators.h").read_bytes()
    digest = hashlib.sha256(code).hexdigest()[:16]
    cache = Path(cpp_extension.get_default_build_root()) / "tensorlift_fake"
    path = cache / f"{torch.__version__}-{digest}.so"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        # A private folder, since a build that is killed leaves a lock that blocks the next one.
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            cpp_extension.load(
                "fake", [str(source)], build_directory=folder, is_python_module=False
            )
            Path(folder, "fake.so").replace(path)
    return ctypes.CDLL(str(path))


def panel():
    return Panel.in_dll(_library(), "fake_panel")


def plug_in(kind, module=None):
    """Makes `kind` this process's device, with `module` as torch's device module for it."""
    settings = panel()
    settings.has_storage, settings.is_directml = kind.has_storage, kind.is_directml
    settings.views = _VIEWS.index(kind.views)
    _library().fake_plug_in()
    if kind.backend != "privateuseone":
        torch.utils.rename_privateuse1_backend(kind.backend)
    torch._register_device_module(kind.backend, module or _device_module(kind.backend))


def allow_backward():
    """A newer torch for CUDA asks CUDA for `backward`'s streams, unless the device has been named.

    This gives it the name that it has, and so makes it torch's accelerator for good.
    """
    torch.utils.rename_privateuse1_backend(torch._C._get_privateuse1_backend_name())


def _device_module(backend):
    module = types.ModuleType(backend)
    module.is_available = lambda: True
    module.device_count = lambda: DEVICE_COUNT
    module.current_device = lambda: 0
    module.device = torch.device  # torch wants a context manager, and a torch.device is one.
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module._is_in_bad_fork = lambda: False
    module.manual_seed_all = lambda seed: None
    return module
