"""A full disk, without filling one."""

import resource
import sys
from contextlib import contextmanager
from unittest import mock


@contextmanager
def disk_full_at(size):
    """No file can grow past `size`. Python would leave the bytecode of a late import cut short, so it writes none."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch.object(sys, "dont_write_bytecode", True):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
