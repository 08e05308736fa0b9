"""Lets a benchmark that is told to stop report what it has."""

import signal


def on_sigterm() -> None:
    """Turns the first SIGTERM into KeyboardInterrupt, and ignores others: `timeout` sends two."""

    def interrupt(*_arguments: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
