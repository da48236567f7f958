"""One writer to a run folder. The system holds the lock, so it ends with its process however that ends."""

import errno
import os
from pathlib import Path
from weakref import WeakValueDictionary

from filelock import FileLock, Timeout

from visgraft.core.console import log
from visgraft.core.errors import RunError
from visgraft.core.files import remove_drafts

# A process that was just killed may need a moment to let go.
_WAIT_SECONDS = 1.0
# What network mounts answer when they have no locks. Cray's gives the kernel's own ENOTSUPP, which has no name here.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, 524)

_held: "WeakValueDictionary[tuple[int, Path], FolderLock]" = WeakValueDictionary()


class FolderLock:
    """Held until its last user closes it or is garbage."""

    def __init__(self, path: Path) -> None:
        # A marker file in place of a lock would outlive a kill, and keep the run out on another machine.
        self._lock = FileLock(path, thread_local=False, fallback_to_soft=False)
        try:
            self._lock.acquire(timeout=_WAIT_SECONDS)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            log.warning("%s cannot be locked (%s). Start only one run in it at a time.", path.parent, error.strerror)
            path.touch()
        self._file = path.stat()
        remove_drafts(path.parent)
        self.users = 0
        self.is_exclusive = False

    @classmethod
    def acquire(cls, folder: Path) -> "FolderLock":
        """Make the folder and lock it.

        Within a process the lock is shared, so that a notebook cell can run twice, unless it `is_exclusive`.
        """
        busy = RunError(f"{folder} is in use by another run. Wait for it, stop it, or use another folder.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            path = folder.resolve() / ".lock"
            lock = _held.get((os.getpid(), path))
            if lock is None or not lock.users or not (path.exists() and os.path.samestat(path.stat(), lock._file)):
                lock = _held[os.getpid(), path] = cls(path)
        except Timeout:
            raise busy from None
        except OSError as error:
            reason = "it is a file" if folder.is_file() else error.strerror
            raise RunError(f"cannot use {folder} as a run folder: {reason}. Choose another.") from error
        if lock.is_exclusive:
            raise busy
        lock.users += 1
        return lock

    def close(self) -> None:
        self.users -= 1
        if not self.users:
            self._lock.release()
