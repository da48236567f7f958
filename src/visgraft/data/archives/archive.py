"""One zip or tar file: its tree of names, and reading a member by its offset."""

import errno
import io
import os
import struct
import unicodedata
import zlib
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from visgraft.core.errors import DataError
from visgraft.data.archives.members import Member, list_members

_FIELDS = len(Member._fields) - 1
_ZIP_HEADER = struct.Struct("<4s22xHH")
_CHUNK_BYTES = 2**16


def file_state(status: os.stat_result) -> tuple[int, int, int, int]:
    """What changes when a file does. Copying tools can restore the modification time, but not the change time."""
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


class Archive:
    """Each read opens the file anew, so threads and processes share nothing, and any number of archives can be open.

    A member that is missing or damaged raises `OSError`, as a file would.

    Attributes:
        path: Absolute.
        folders: What each folder holds, as the name and whether it is a folder. The top one is "".
        listed_folders: Those that have an entry of their own, which the ones above the packed folder lack.
    """

    def __init__(self, path: str, file: BinaryIO, kind: str) -> None:
        self.path, self.kind, self.status = path, kind, os.fstat(file.fileno())
        self.folders: dict[str, dict[str, bool]] = {"": {}}
        self.listed_folders: set[str] = set()
        self._rows: dict[str, int] = {}
        self._numbers = array("q")
        for member in list_members(file, kind, path):
            name, is_folder = member.name.removesuffix("/"), member.name.endswith("/")
            if is_folder:
                self.listed_folders.add(name)
                self.folders.setdefault(name, {})
            else:
                # Of two members with one name the later counts, as when an updated archive is unpacked.
                self._rows[name] = len(self._numbers)
                self._numbers.extend(member[1:])
            self._add_to_parents(name, is_folder)

    def name_of(self, path: str) -> str | None:
        """The name in the archive of a normalised absolute path, or None if that lies outside."""
        if path.startswith(self.path) and path[len(self.path) : len(self.path) + 1] in ("", os.sep):
            name = path[len(self.path) + 1 :].replace(os.sep, "/")
            if name.isascii() or name in self._rows or name in self.folders:
                return name
            # macOS finds a file by either spelling of an accent, so a table packed there may use the other.
            spellings = (unicodedata.normalize("NFD", name), unicodedata.normalize("NFC", name))
            return next((each for each in spellings if each in self._rows or each in self.folders), name)
        return None

    def member(self, name: str) -> Member:
        if (row := self._rows.get(name)) is None:
            code = errno.EISDIR if name in self.folders else errno.ENOENT
            raise OSError(code, os.strerror(code), f"{self.path}/{name}")
        return Member(name, *self._numbers[row : row + _FIELDS])  # type: ignore[arg-type]

    def read(self, name: str) -> bytes:
        member = self.member(name)
        with open_unchanged(self.path, self.status) as file:
            self.seek_to(file, member)
            content = file.read(member.packed_size)
        if member.is_deflated:
            with _inflating():
                content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, member.size + 1)
        if len(content) != member.size or (self.kind == "zip" and zlib.crc32(content) != member.crc):
            raise _damaged()
        return content

    def open(self, name: str) -> BinaryIO:
        """A member as a file. Seeking backwards in a compressed one unpacks it again from its start."""
        member = self.member(name)
        if member.size <= _CHUNK_BYTES:
            return io.BytesIO(self.read(name))
        file = open_unchanged(self.path, self.status)
        try:
            self.seek_to(file, member)
        except OSError:
            file.close()
            raise
        return io.BufferedReader(_MemberFile(file, member, has_crc=self.kind == "zip"))

    def seek_to(self, file: BinaryIO, member: Member) -> int:
        """Go to a member's first byte, and return its offset."""
        file.seek(member.offset)
        if self.kind == "zip":
            mark, name_length, extra_length = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size).ljust(_ZIP_HEADER.size))
            if mark != b"PK\3\4":
                raise _damaged()
            file.seek(name_length + extra_length, os.SEEK_CUR)
        return file.tell()

    def _add_to_parents(self, name: str, is_folder: bool) -> None:
        while name:
            parent, _, last = name.rpartition("/")
            is_known = parent in self.folders
            if self.folders.setdefault(parent, {}).setdefault(last, is_folder) != is_folder:
                raise DataError(f"{self.path}: {name} is both a file and a folder. Pack the folder again.")
            name, is_folder = "" if is_known else parent, True


def open_unchanged(path: str, status: os.stat_result) -> BinaryIO:
    """Open a file whose offsets were taken when it had `status`."""
    file = open(path, "rb", buffering=0)  # noqa: PTH123, SIM115 - making a Path costs as much as the read
    now = os.fstat(file.fileno())
    if (now.st_size, now.st_mtime_ns) != (status.st_size, status.st_mtime_ns):
        file.close()
        raise DataError(f"{path} changed while it was open. Open it again once it is complete.")
    return file


class _MemberFile(io.RawIOBase):
    """Takes over `file`, which stands at the member's first byte."""

    def __init__(self, file: BinaryIO, member: Member, *, has_crc: bool) -> None:
        self._file, self._member, self._has_crc = file, member, has_crc
        self._start, self._position = file.tell(), 0
        self._rewind()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._member.size)[whence], 0)
        return self._position

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(2**20), b""))

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if (count := min(len(buffer), self._member.size - self._position)) <= 0:
            return 0
        if self._member.is_deflated:
            if self._position < self._passed:
                self._rewind()
            while self._passed < self._position:
                self._pass(self._inflate(min(self._position - self._passed, 2**20)))
            content = self._inflate(count)
        else:
            self._file.seek(self._start + self._position)
            content = self._file.read(count)
        if self._position == self._passed:
            self._pass(content)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def close(self) -> None:
        self._file.close()
        super().close()

    def _rewind(self) -> None:
        self._file.seek(self._start)
        self._inflater, self._passed, self._crc = zlib.decompressobj(-zlib.MAX_WBITS), 0, 0

    def _pass(self, content: bytes) -> None:
        """Account for the next bytes in order. The checksum can be compared once all have gone by."""
        self._passed += len(content)
        self._crc = zlib.crc32(content, self._crc)
        if not content or (self._has_crc and self._passed == self._member.size and self._crc != self._member.crc):
            raise _damaged()

    def _inflate(self, count: int) -> bytes:
        while True:
            packed = self._inflater.unconsumed_tail or self._file.read(_CHUNK_BYTES)
            with _inflating():
                content = self._inflater.decompress(packed, count)
            if content or not packed or self._inflater.eof:
                return content


@contextmanager
def _inflating() -> Iterator[None]:
    try:
        yield
    except zlib.error as error:
        raise _damaged() from error


def _damaged() -> OSError:
    return OSError(errno.EIO, "Its bytes in the archive are damaged")
