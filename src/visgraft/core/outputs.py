"""The one rule for the files that commands write where the user says.

Without `overwrite`, a file is replaced only if visgraft wrote it under that name, as the same kind of output, nobody
has changed it since, and it is not an input. Content cannot show that: corrected predictions look like predictions,
and are someone's labels. So each output gets a receipt, in an extended attribute or else in the cache.
"""

import io
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING

from visgraft.core.errors import WriteError
from visgraft.core.files import PathLike, atomic_path, cache_folder, expanded, write_errors

if TYPE_CHECKING:
    from PIL.Image import Image

_ATTRIBUTE = "user.visgraft.receipt"
# Size and time show a change to a file of any length. Its first bytes are for file systems with a coarse clock.
_DIGESTED_BYTES = 2**20


class Output:
    """A file to write. Make it before the work: it raises `WriteError` if the file may not or cannot be written.

    Args:
        kind: Who writes it, for messages and receipts, such as "predict".
        inputs: The files that the work reads. They are looked at only if something stands at `path`.
    """

    def __init__(self, path: PathLike, kind: str, *, inputs: Iterable[PathLike] = (), overwrite: bool = False) -> None:
        self.path, self._kind, self._overwrite = expanded(path), kind, overwrite
        require_replaceable([self.path], kind, inputs=inputs, overwrite=overwrite)

    @contextmanager
    def writing(self, *, durable: bool = True) -> Iterator[Path]:
        """As `atomic_path`."""
        with atomic_path(self.path, durable=durable) as partial:
            yield partial
            # The work may have taken hours, with the earlier file open in an editor.
            require_replaceable([self.path], self._kind, overwrite=self._overwrite)
        with suppress(OSError, WriteError):  # Without a receipt, the next command asks for --overwrite.
            leave_receipt(self.path, self._kind)

    def write_picture(self, picture: "Image", kind: str, **options: object) -> None:
        """Given a file, Pillow's JPEG encoder takes a short write on a full disk for a whole one."""
        picture.save(encoded := io.BytesIO(), kind, **options)
        with self.writing() as partial:
            partial.write_bytes(encoded.getbuffer())


def require_replaceable(
    paths: Iterable[Path],
    kind: str | None,
    *,
    inputs: Iterable[PathLike] = (),
    overwrite: bool = False,
    is_own: Callable[[Path], bool] | None = None,
) -> None:
    """The rule of `Output`, for many files at once.

    `is_own` is for outputs that keep their own record. Without a `kind`, no file counts as an earlier output.
    """
    standing = [(path, status) for path in paths if (status := _standing(path))]
    if overwrite or not standing:
        return
    by_identity = {_identity(status): path for path, status in standing}
    for given in inputs:
        with suppress(OSError, ValueError):  # URLs and the members of archives are no files.
            if path := by_identity.get(_identity(expanded(given).stat())):
                raise _refusal(path, "an input of this command" + f", as {given}" * (expanded(given) != path))
    for path, status in standing:
        if not status.st_mode & 0o222:
            raise _refusal(path, "write-protected")
        if kind is None:
            raise _refusal(path, "perhaps the only copy")
        if status.st_size and not (is_own(path) if is_own else has_receipt(path, kind)):
            raise _refusal(path, f"not as an earlier `{kind}` left it, so it may be your own work")


def _refusal(path: Path, reason: str) -> WriteError:
    return WriteError(
        f"{path} exists and is {reason}. Nothing was changed. "
        "Choose another place, or pass --overwrite (overwrite=True) to replace it."
    )


def _standing(path: Path) -> os.stat_result | None:
    """The status of the file at `path`, if there is one. Raises if no file can be written there."""
    with write_errors(path):
        try:
            status = path.stat()
        except FileNotFoundError:
            status = None
        except ValueError as error:
            raise WriteError(f"cannot write {path}: no file can have that name. Choose another.") from error
        if status and not stat.S_ISREG(status.st_mode):
            what = "a folder" if stat.S_ISDIR(status.st_mode) else "a device or a pipe"
            raise WriteError(f"cannot write {path}: it is {what}. Name a file.")
        folder = next(filter(Path.exists, path.absolute().parents))
    if not os.access(folder, os.W_OK):
        raise WriteError(f"cannot write {path}: {folder} is read-only. Choose another place.")
    return status


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _receipt(path: Path, kind: str) -> bytes:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        facts = ascii((kind, path.name, status.st_size, status.st_mtime_ns)).encode()
        return blake2b(facts + file.read(_DIGESTED_BYTES), digest_size=16).digest()


def _cached_receipt(path: Path) -> Path:
    return cache_folder("receipts") / blake2b(os.fsencode(path.resolve()), digest_size=16).hexdigest()


def leave_receipt(path: Path, kind: str) -> None:
    receipt = _receipt(path, kind)
    # An attribute stays with the file, for other machines and for containers whose cache starts empty.
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(path, _ATTRIBUTE, receipt)
            return
    with atomic_path(_cached_receipt(path), durable=False) as partial:
        partial.write_bytes(receipt)


def has_receipt(path: Path, kind: str) -> bool:
    """Whether the file is just as a command of that `kind` left it."""
    with suppress(OSError):
        file = path.resolve()
        receipt = _receipt(file, kind)
        if sys.platform == "linux":
            with suppress(OSError):
                return os.getxattr(file, _ATTRIBUTE) == receipt
        return _cached_receipt(file).read_bytes() == receipt
    return False
