"""An application's folder, and the environment and data that are made for it in build/apps."""

import dataclasses
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import tomllib
from kinds import CPU, TESTS, Kind

APPS = Path(__file__).resolve().parent
BUILD = APPS.parent / "build" / "apps"
MIB = 1 << 20

# The ways in which main.py runs. Only RUNNER is under `python -m tensorlift`.
PLAIN = "plain"  # It loads its model as it would without tensorlift.
RUNNER = "runner"
STREAM_WEIGHTS = "stream_weights"  # It calls that function itself.
FROM_PRETRAINED = "from_pretrained"  # Likewise.

_VARIABLES = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TQDM_DISABLE": "1",
    "NVIDIA_TF32_OVERRIDE": "0",  # TF32 keeps too few bits to agree with the CPU.
    "PYTHONDONTWRITEBYTECODE": "",  # uv compiles nothing, so each start would compile torch.
}


@dataclasses.dataclass
class Budget:
    """Makes a case stream its weights. The device may hold these two sizes, and no more."""

    weights_mib: int
    activations_mib: int
    ways: tuple[str, ...] = (STREAM_WEIGHTS, RUNNER)
    is_exact: bool = True  # The outputs are, bit for bit, those of a plain run on that device.

    @property
    def weights_bytes(self) -> int:
        return self.weights_mib * MIB

    @property
    def capacity_bytes(self) -> int:
        return (self.weights_mib + self.activations_mib) * MIB


@dataclasses.dataclass
class Application:
    """A folder with main.py, and optionally prepare.py, requirements.txt and app.toml.

    Both scripts are called as `SCRIPT DATA_FOLDER [CASE]`. Without requirements.txt, they run in
    the harness's own environment. app.toml sets the fields after `name`.
    """

    name: str
    kinds: tuple[str, ...] = ("directml",)  # Of device, as kinds.py names them.
    cases: tuple[str, ...] = ("",)  # Each is prepared, run and measured by itself.
    large_cases: tuple[str, ...] = ()  # Added by --large, and held to its limit.
    large_limit_mib: int = 256  # Of RAM, for the load.
    way: str = RUNNER  # For the cases that have no budget.
    scripts: str = ""  # Another application, whose scripts this one runs.
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    budgets: dict[str, Budget] = dataclasses.field(default_factory=dict)  # By case.

    @property
    def _requirements(self) -> Path:
        return APPS / self.name / "requirements.txt"

    @property
    def python(self) -> Path:
        if self._requirements.exists():
            return BUILD / self.name / "venv" / "bin" / "python"
        return Path(sys.executable)

    def script(self, name: str) -> Path:
        return APPS / (self.scripts or self.name) / name

    def data(self, case: str) -> Path:
        return BUILD / self.name / "data" / (case or "default")

    def arguments(self, script: str, case: str) -> list[str | Path]:
        return [self.script(script), self.data(case), *([case] if case else [])]

    def budget(self, case: str, way: str) -> Budget | None:
        return None if way == PLAIN else self.budgets.get(case)

    def command(self, case: str, kind: Kind, way: str) -> list[str | Path]:
        runner = []
        if way == RUNNER:
            runner = ["-m", "tensorlift", "--device", kind.device]
            if budget := self.budget(case, way):
                runner += ["--device-budget", str(budget.weights_bytes)]
        return [self.python, *kind.launcher, *runner, *self.arguments("main.py", case)]

    def install(self) -> None:
        if self._requirements.exists():
            venv = self.python.parent.parent
            _uv("venv", "--allow-existing", "--python", sys.executable, venv)
            # ninja and setuptools build the test device, and tensorlift needs tqdm.
            ours = ("ninja", "numpy", "setuptools", "tqdm")
            _uv("pip", "install", "--python", self.python, "-r", self._requirements, *ours)
        self._link_modules()

    def _link_modules(self) -> None:
        """Links each module by itself: its neighbours would shadow the application's packages."""
        links = BUILD / self.name / "modules"
        links.mkdir(parents=True, exist_ok=True)
        for target in (
            Path(importlib.util.find_spec("tensorlift").origin).parent,
            TESTS / "support",
            TESTS / "support" / "lookalike" / "torch_directml",
            APPS / "sample_models.py",
            APPS / "on_test_device.py",
            APPS / "probe.py",
        ):
            (links / target.name).unlink(missing_ok=True)
            (links / target.name).symlink_to(target)

    def environment(self, case: str, kind: Kind, way: str, results: Path) -> dict[str, str]:
        budget = self.budget(case, way)
        return {
            **kind.environment(results),
            **_VARIABLES,
            "PATH": f"{self.python.parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(BUILD / self.name / "modules"),
            "APPS_DEVICE": kind.device,
            "APPS_WAY": way,
            "APPS_BUDGET_BYTES": str(budget.weights_bytes if budget else 0),
            "APPS_CAPACITY_BYTES": str(budget.capacity_bytes if budget else 0),
            "APPS_LARGE": str(int(case in self.large_cases)),
            "APPS_RESULTS": str(results),
            **self.variables,
        }

    def prepare(self, case: str) -> None:
        """Makes the case's data, unless these scripts and versions have made it before."""
        data, script = self.data(case), self.script("prepare.py")
        sources = (script, APPS / "sample_models.py", self._requirements)
        recipe = b"".join(path.read_bytes() for path in sources if path.exists())
        stamp = data / f".made-by-{hashlib.sha256(recipe).hexdigest()[:16]}"
        if stamp.exists():
            return
        shutil.rmtree(data, ignore_errors=True)
        data.mkdir(parents=True)
        if script.exists():
            command = [self.python, *self.arguments("prepare.py", case)]
            environment = self.environment(case, CPU, PLAIN, data)
            subprocess.run(command, env=environment, cwd=data, stdout=sys.stderr, check=True)
        stamp.touch()


def _uv(*arguments: str | Path) -> None:
    subprocess.run(["uv", "--quiet", *arguments], check=True)


def names() -> list[str]:
    markers = (*APPS.glob("*/main.py"), *APPS.glob("*/app.toml"))
    return sorted({path.parent.name for path in markers})


def read(name: str) -> Application:
    path = APPS / name / "app.toml"
    settings = tomllib.loads(path.read_text()) if path.exists() else {}
    budgets = {case: Budget(**fields) for case, fields in settings.pop("budgets", {}).items()}
    return Application(name, budgets=budgets, **settings)
