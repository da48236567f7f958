"""One writer to a run folder. The system holds the lock, so it ends with its process however that ends."""

import os
from pathlib import Path
from weakref import WeakValueDictionary

from filelock import FileLock, Timeout

from visgraft.core.errors import RunError

# A process that was just killed may need a moment to let go.
_WAIT_SECONDS = 1.0

_held: "WeakValueDictionary[tuple[int, Path], FolderLock]" = WeakValueDictionary()


class FolderLock:
    """Held until its last user releases it or is garbage."""

    def __init__(self, path: Path) -> None:
        self._lock = FileLock(path, thread_local=False)
        self._lock.acquire(timeout=_WAIT_SECONDS)
        self._file = path.stat()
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

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self._lock.release()
