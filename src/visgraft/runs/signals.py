"""The signals that end a process as a flag, so that a loop can finish its step and save before it stops."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self

# A closed terminal, the warnings of Slurm and other schedulers, and a soft limit on CPU time. Windows has none.
_WARNINGS = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU") if hasattr(signal, name)]


class StopRequest:
    """Inside `with StopRequest() as stop:`, a signal only sets `stop.signal`. A second Ctrl-C stops at once.

    It takes SIGTERM and Ctrl-C. It also takes SIGHUP, SIGUSR1, SIGUSR2 and SIGXCPU, unless they are ignored, as under
    nohup, or the program handles them. Off the main thread, where Python delivers no signals, it does nothing.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        self._previous: dict[int, Any] = {}
        self._owner = os.getpid()

    def __enter__(self) -> Self:
        self._owner = os.getpid()
        if threading.current_thread() is threading.main_thread():
            fatal = [number for number in _WARNINGS if signal.getsignal(number) == signal.SIG_DFL]
            self._previous = {each: signal.signal(each, self._note) for each in (signal.SIGINT, signal.SIGTERM, *fatal)}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._previous = {}

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number != signal.SIGINT and os.getpid() != self._owner:
            # A forked worker inherits this handler, and its parent must still be able to end it.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if number == signal.SIGINT and self.signal is not None:
            raise KeyboardInterrupt
        self.signal = self.signal or number
