"""The kinds of device that applications run on, and how a process is started for each."""

import dataclasses
import os
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1] / "python" / "tests"
sys.path.append(str(TESTS))

from support import cuda_substitute, fake  # noqa: E402
from support.cuda_substitute.library import MISUSE_LOG_VARIABLE  # noqa: E402

MISUSE_LOG = "misuses.txt"


@dataclasses.dataclass(frozen=True)
class Kind:
    name: str
    device: str  # As the runner is given it.
    needs_plugging_in: bool = False

    @property
    def launcher(self) -> list[str]:
        """Python's first arguments."""
        return ["-m", "on_test_device", self.name] if self.needs_plugging_in else []

    @property
    def shows_host_ram(self) -> bool:
        """The substitute's GPUs are made of anonymous RAM, which cannot be told from the host's."""
        return self.name != "substitute"

    def environment(self, results: Path) -> dict[str, str]:
        if self.name == "substitute":
            return {
                **cuda_substitute.environment(),
                MISUSE_LOG_VARIABLE: str(results / MISUSE_LOG),
                "SUBSTITUTE_CUDA_ONE_GPU": "1",  # It has no NCCL,
                "USE_HUB_KERNELS": "0",  # and runs no kernel that transformers would fetch.
            }
        return {**os.environ, **({} if self.name == "cuda" else {"CUDA_VISIBLE_DEVICES": ""})}


CPU = Kind("cpu", "cpu")
KINDS = {
    **{name: Kind(name, kind.backend, needs_plugging_in=True) for name, kind in fake.KINDS.items()},
    "directml": Kind("directml", "dml"),  # Importing the look-alike plugs it in, as the real one.
    "substitute": Kind("substitute", "cuda", needs_plugging_in=True),
    "cuda": Kind("cuda", "cuda"),
}
