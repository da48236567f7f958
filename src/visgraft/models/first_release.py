"""A run that goes on builds its model again, and one of the first release must get the model that it began with."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IS_ON = ContextVar("first_release", default=False)


@contextmanager
def as_first_release(is_on: bool) -> Iterator[None]:
    """Within it, providers read repositories and build models as that release did."""
    token = _IS_ON.set(is_on)
    try:
        yield
    finally:
        _IS_ON.reset(token)


def is_first_release() -> bool:
    return _IS_ON.get()
