"""Paths that lead into an archive, such as `photos.zip/cats/1.jpg`."""

import errno
import io
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PosixPath, WindowsPath
from typing import IO, TYPE_CHECKING, NamedTuple, Self

from visgraft.core.errors import DataError
from visgraft.core.files import PathLike
from visgraft.data.archives.archive import Archive, file_state
from visgraft.data.archives.members import archive_kind

# A dataset holds on to its own archive. These only spare a second listing while data is being opened.
_ARCHIVES_KEPT = 4
_recent: tuple[Archive, ...] = ()

if TYPE_CHECKING:
    _SystemPath = Path
else:
    _SystemPath = WindowsPath if os.name == "nt" else PosixPath


class ArchivePath(_SystemPath):
    """A path that takes an archive on its way for a folder. Outside any archive it is an ordinary path."""

    def open(  # type: ignore[override]
        self,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> IO[bytes] | IO[str]:
        if (place := locate(self)) is None:
            return Path(self).open(mode, buffering, encoding, errors, newline)
        if set(mode) - set("rbt"):
            raise OSError(errno.EROFS, "An archive is only read", str(self))
        file = place.archive.open(place.name)
        return file if "b" in mode else io.TextIOWrapper(file, encoding, errors, newline)

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        """A member has the archive's times, so that it counts as changed whenever that does."""
        if (place := locate(self)) is None:
            return Path(self).stat(follow_symlinks=follow_symlinks)
        archive, name = place
        kind, size = (stat.S_IFDIR, 0) if name in archive.folders else (stat.S_IFREG, archive.member(name).size)
        whole = archive.status
        times = {"st_mtime_ns": whole.st_mtime_ns, "st_ctime_ns": whole.st_ctime_ns}
        return os.stat_result((kind | 0o444, *whole[1:6], size, *whole[7:]), times)

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return bool(self._mode())

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(self._mode())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISREG(self._mode())

    def iterdir(self) -> Iterator[Self]:  # type: ignore[override]
        return (self / entry.name for entry in scan(self))

    def _mode(self) -> int:
        with suppress(OSError, ValueError):
            return self.stat().st_mode
        return 0


class Place(NamedTuple):
    archive: Archive
    name: str


class MemberEntry(NamedTuple):
    """What `os.DirEntry` is to a folder."""

    name: str
    is_folder: bool

    def is_dir(self) -> bool:
        return self.is_folder

    def is_file(self) -> bool:
        return not self.is_folder


Entry = os.DirEntry[str] | MemberEntry


def scan(folder: Path) -> Iterator[Entry]:
    """`os.scandir` for any path."""
    if isinstance(folder, ArchivePath) and (place := locate(folder)):
        if place.name not in place.archive.folders:
            place.archive.member(place.name)
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(folder))
        yield from map(MemberEntry._make, place.archive.folders[place.name].items())
    else:
        with os.scandir(folder) as entries:
            yield from entries


def through_archive(path: PathLike) -> Path:
    """An `ArchivePath` if `path` is an archive or leads into one, as that is now, and else an ordinary path."""
    return Path(path) if locate(path, afresh=True) is None else ArchivePath(path)


def is_file(path: Path) -> bool:
    """Unlike `Path.is_file`, it does not raise on a name that is too long, as text from a data file may be."""
    return path.is_file() if isinstance(path, ArchivePath) else os.path.isfile(path)  # noqa: PTH113


def exists(path: Path) -> bool:
    """As `is_file`, for files and folders."""
    return path.exists() if isinstance(path, ArchivePath) else os.path.exists(path)  # noqa: PTH110


def locate(path: PathLike, *, afresh: bool = False) -> Place | None:
    """The archive that `path` is or leads into, with the name there, which need not exist."""
    whole = os.path.abspath(path)  # noqa: PTH100 - this also resolves "..", and follows no link
    for archive in () if afresh else _recent:
        if (name := archive.name_of(whole)) is not None:
            return Place(archive, name)
    file = whole
    while not os.path.exists(file) and (parent := os.path.dirname(file)) != file:  # noqa: PTH110, PTH120
        file = parent
    found = open_archive(file) if os.path.isfile(file) else None  # noqa: PTH113 - these never raise
    return None if found is None else Place(found, found.name_of(whole) or "")


def open_archive(path: str) -> Archive | None:
    """The archive at an absolute path, or None for another kind of file."""
    global _recent
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            state = file_state(os.fstat(file.fileno()))
            archive = next((each for each in _recent if (each.path, file_state(each.status)) == (path, state)), None)
            if archive is None and (kind := archive_kind(file, path)):
                archive = Archive(path, file, kind)
            others = tuple(each for each in _recent if each.path != path)
            _recent = others if archive is None else (archive, *others[: _ARCHIVES_KEPT - 1])
            return archive
    except PermissionError:
        return None  # Whoever reads the file reports this.
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}. Check its disk.") from error
