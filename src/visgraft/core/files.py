"""Atomic writes, and the place for files that can be made again."""

import codecs
import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from visgraft.core.errors import WriteError

PathLike = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"
# For `errors=`: file names that are not valid text keep their bytes, and what else cannot be encoded is spelt out.
ODD_NAMES = "visgraft.odd_names"


def _encode_odd(error: UnicodeError) -> tuple[str | bytes, int]:
    assert isinstance(error, UnicodeEncodeError)
    try:
        return codecs.lookup_error("surrogateescape")(error)
    except UnicodeError:
        return codecs.backslashreplace_errors(error)


codecs.register_error(ODD_NAMES, _encode_odd)
_ABANDONED_SECONDS = 3600


def expanded(path: PathLike) -> Path:
    """The path with `~` spelled out. Unlike `Path.expanduser`, it leaves an unknown user's name as it is."""
    # A path into an archive keeps its class.
    return (type(path) if isinstance(path, Path) else Path)(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def write_errors(path: PathLike) -> Iterator[None]:
    """Turn an `OSError`, such as a full disk, into a `WriteError` about `path`."""
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"cannot write {path}: {error.strerror or error}. "
            "Check the path, its permissions and the free space on its disk."
        ) from error


@contextmanager
def atomic_path(path: PathLike, *, durable: bool = True) -> Iterator[Path]:
    """Yield a hidden path beside `path` to write to; it replaces `path` only if the block ends without an error.

    Missing folders are made, and a file that is replaced hands on its mode and group.
    Without `durable` it does not wait for the disk, so a power cut may spoil the file.
    """
    target = Path(path).absolute()
    partial = target.parent / f".{target.name[:50]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}"
    try:
        with write_errors(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.is_file():
                partial.touch(0o600)  # The file may be private, and then so is its draft.
            yield partial
            if durable:
                with partial.open("rb+") as file:
                    os.fsync(file.fileno())
            inherit_mode(target, partial)
            partial.replace(target)
            if durable:
                sync_folder(target.parent)
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_drafts(folder: Path, idle_seconds: float | None = None) -> None:
    """Delete what killed writers left in `folder`. Where others may be writing, give the age of a dead draft."""
    for draft in folder.glob(f".*.{'[0-9a-f]' * 8}{PARTIAL_SUFFIX}"):
        with suppress(OSError):
            if idle_seconds is None or time.time() - draft.stat().st_mtime > idle_seconds:
                draft.unlink()


def inherit_mode(old: Path, new: Path) -> None:
    """Give `new` the permissions, owner and group of `old`, as far as that exists and the system lets us."""
    with suppress(OSError):
        status = old.stat()
        new.chmod(status.st_mode & 0o777)
        if hasattr(os, "chown"):
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)


def write_bytes(path: PathLike, content: bytes) -> None:
    """Write a whole file atomically."""
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically. File names that are not valid UTF-8 keep their bytes."""
    write_bytes(path, text.encode("utf-8", ODD_NAMES))


def write_json(path: PathLike, value: object) -> None:
    """Write indented JSON atomically."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def sync_folder(folder: Path) -> None:
    """Make a rename inside `folder` survive a power cut, where the system can."""
    # Windows and some network file systems cannot open or sync a folder.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def cache_folder(purpose: str) -> Path:
    """The folder for one kind of file that can be made again, under `VISGRAFT_CACHE` or the user's cache.

    Drafts that were given up long ago are deleted from it.
    """
    folder = Path(os.environ.get("VISGRAFT_CACHE") or user_cache_path("visgraft")) / purpose
    with suppress(OSError):
        remove_drafts(folder, _ABANDONED_SECONDS)
    return folder
