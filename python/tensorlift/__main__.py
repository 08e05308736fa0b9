"""python -m tensorlift: runs a Python program under `tensorlift.patch`, or the command."""

import argparse
import atexit
import os
import runpy
import shutil
import sys
import sysconfig

from ._base.errors import Error
from ._io.command import COMMANDS, run_command

_USAGE = (
    "%(prog)s [--device D] [--device-budget N] [--cache-budget N] [--host-budget N] [--no-verify] "
    "[--report] (SCRIPT | -m MODULE) [ARGUMENT ...]"
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m tensorlift",
        _USAGE,
        "Runs a Python program with its loads, saves and moves going through tensorlift.",
        epilog=f"It also runs the `tensorlift` command, on URLs too: {', '.join(COMMANDS)}.",
        allow_abbrev=False,
    )
    parser.add_argument("--device", metavar="D", help='where requests for CUDA go, such as "dml"')
    parser.add_argument(
        "--device-budget", metavar="N", help="the device's memory for weights; the rest is streamed"
    )
    parser.add_argument(
        "--cache-budget", metavar="N", default=0, help="RAM in which to keep streamed weights"
    )
    parser.add_argument("--host-budget", metavar="N", help='RAM for staging, such as "256MiB"')
    parser.add_argument(
        "--no-verify", dest="verify", action="store_false", help="check no checksums, as in torch"
    )
    parser.add_argument(
        "--report", action="store_true", help="at exit, print what went where, and the peak RAM"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument(
        "command",
        metavar="SCRIPT",
        nargs=argparse.REMAINDER,
        help="a file, or a command that a package installed; then its own arguments",
    )
    return parser


def _find_script(name: str) -> str | None:
    if os.path.exists(name):
        return name
    return shutil.which(
        name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    )


def _is_command(word: str) -> bool:
    """A Python program of that name comes first. The system's own `diff` is none."""
    is_installed = shutil.which(word, path=sysconfig.get_path("scripts")) is not None
    return word in COMMANDS and not (os.path.isfile(word) or is_installed)


def main() -> None:
    if _is_command(sys.argv[1] if sys.argv[1:] else ""):
        sys.exit(run_command(sys.argv[1:]))
    parser = _parser()
    options = parser.parse_args()
    if not options.command:
        parser.error("give a script, or -m and a module")
    name, *arguments = options.command
    if not options.is_module and _is_command(name):
        parser.error(f"these options are for a Python program; see `tensorlift {name} --help`")
    program = name if options.is_module else _find_script(name)
    if program is None:
        parser.error(f"there is no script or command named {name!r}")

    # It imports torch, which --help should not wait for.
    from ._patch import arrivals, patch, state

    try:
        patch(
            options.device,
            device_budget=options.device_budget,
            cache_budget=options.cache_budget,
            host_budget=options.host_budget,
            verify=options.verify,
        )
    except Error as error:
        parser.exit(1, f"tensorlift: {error}\n")
    if options.report:
        state.report.start()
        atexit.register(print, state.report, file=sys.stderr)
    if options.device is not None:
        arrivals.await_first(options.device)
    sys.argv = [program, *arguments]
    try:
        _run(program, options.is_module)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:  # Then the failure is the news.
            arrivals.stop_waiting()
        raise


def _run(program: str, is_module: bool) -> None:
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        if not getattr(sys.flags, "safe_path", sys.flags.isolated):
            sys.path[0] = os.path.dirname(os.path.realpath(program))  # As Python itself does.
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main()
