"""Work that must not stop halfway."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

_MOST_TRIES = 8


class Unfinished(Exception):
    """An action failed however often it was tried. `done` counts those before it."""

    def __init__(self, done: int) -> None:
        super().__init__(done)
        self.done = done


def run_to_the_end(actions: Sequence[Callable[[], object]]) -> None:
    """Run every action, and only then raise what interrupted them. An action must be harmless to repeat."""
    done, failures = 0, dict[int, list[BaseException]]()
    with _ctrl_c_deferred():
        while done < len(actions):
            try:
                while done < len(actions):
                    actions[done]()
                    done += 1
            except BaseException as error:  # Other signals' handlers, and other threads, can raise anything here.
                failures.setdefault(done, []).append(error)
                if len(failures[done]) == _MOST_TRIES:
                    raise Unfinished(done) from error
    for errors in failures.values():
        raise errors[0]


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Catching is not enough: a second Ctrl-C can arrive while the first is being handled."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    pressed = []
    try:
        signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            handler(signal.SIGINT, None)
