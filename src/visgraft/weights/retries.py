"""A few more tries where a server is busy or a transfer breaks off.

The Hub's client has this too, but it logs each URL whole, and refuses every host under HF_HUB_OFFLINE.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http.client import IncompleteRead
from typing import TypeVar

from visgraft.core.console import log

Answer = TypeVar("Answer")

_WAITS = (1, 2, 4)
_LONGEST_WAIT = 60
_PASSING = (408, 429, 500, 502, 503, 504)


def with_retries(attempt: Callable[[], Answer], name: str) -> Answer:
    """Call `attempt` until it works, or fails in a way that waiting will not mend. Its last error is raised."""
    for least in _WAITS:
        try:
            return attempt()
        except Exception as error:
            causes = _causes(error)
            broke_off = any(isinstance(each, ConnectionResetError | IncompleteRead) for each in causes)
            wait = max(least, seconds_asked(error))
            if not (broke_off or http_status(error) in _PASSING) or wait > _LONGEST_WAIT:
                raise
        log.info("The server of %s is busy or broke off. Trying again in %d s.", name, wait)
        time.sleep(wait)
    return attempt()


def http_status(error: BaseException) -> int | None:
    """The server's answer behind an error of urllib or of the Hub's client."""
    answers = (getattr(each, "response", each) for each in _causes(error))
    codes = (getattr(each, "status_code", None) or getattr(each, "status", None) for each in answers)
    return next(filter(None, codes), None)


def seconds_asked(error: BaseException) -> int:
    """The answer's `Retry-After`, which is a number or a date; 0 without one."""
    for each in _causes(error):
        text = (getattr(getattr(each, "response", each), "headers", None) or {}).get("Retry-After", "")
        with suppress(ValueError, OverflowError):
            date = parsedate_tz(text)
            return round(mktime_tz(date) - time.time() if date else float(text))
    return 0


def _causes(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_causes(error.__cause__)]
