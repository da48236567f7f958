"""Replacing a TSV file and its indexes together, which one `atomic_path` for each cannot do."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from visgraft.core.errors import WriteError
from visgraft.core.files import PARTIAL_SUFFIX, PathLike, sync_folder


@contextmanager
def write_errors(path: PathLike) -> Iterator[None]:
    """Turn an `OSError`, such as a full disk, into a `WriteError` about `path`."""
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"cannot write {path}: {error.strerror or error}. Check its folder's permissions and free space."
        ) from error


@contextmanager
def staged(main: PathLike, *derived: PathLike, durable: bool = True) -> Iterator[list[Path]]:
    """Yield a hidden path for each file, and move them into place once the block has written them all.

    The `derived` files can be made again from `main`. Their old versions go first, so that a kill between two
    renames leaves them missing and never stale. With `durable`, `main` reaches the disk before it is renamed.
    """
    targets = [Path(path).absolute() for path in (main, *derived)]
    partials = [path.parent / f".{path.name[:100]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}" for path in targets]
    try:
        with write_errors(main):
            if targets[0].is_dir():
                raise WriteError(f"cannot write {main}: it is a folder. Name a file.")
            targets[0].parent.mkdir(parents=True, exist_ok=True)
            yield partials
            if durable:
                with partials[0].open("rb+") as file:
                    os.fsync(file.fileno())
            for target in targets[1:]:
                target.unlink(missing_ok=True)
            for partial, target in zip(partials, targets, strict=True):
                partial.replace(target)
            if durable:
                sync_folder(targets[0].parent)
    finally:
        for partial in partials:
            with suppress(OSError):
                partial.unlink()
