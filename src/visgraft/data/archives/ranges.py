"""Reading any range of a large file, which may lie in an archive."""

import io
import zlib
from bisect import bisect_right
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from visgraft.core.errors import DataError
from visgraft.data.archives.archive import file_state, open_unchanged
from visgraft.data.archives.path import ArchivePath, locate

if TYPE_CHECKING:
    from zlib import _Decompress

# A read in a compressed member starts from a copy of the unpacker's state, which takes 40 KB. With more than 1 MiB
# between two of them a read costs more than decoding a photo.
MAX_DEFLATED_BYTES = 2**30
_MOST_STATES, _LEAST_SPACING = 1024, 2**17
_CHUNK_BYTES = 2**14


class FileRanges:
    """Threads and processes can share one. `state` changes when the file does."""

    def __init__(self, path: Path) -> None:
        self.path, self._start, self._deflated = path, 0, None
        self._states: list[tuple[int, int, _Decompress]] = []
        try:
            status = path.stat()
            self.size, self.state = status.st_size, file_state(status)
            self._file, self._status = str(path.absolute()), status
            if isinstance(path, ArchivePath) and (place := locate(path)):
                archive, member = place.archive, place.archive.member(place.name)
                self._file, self._status = archive.path, archive.status
                with open_unchanged(self._file, self._status) as file:
                    self._start = archive.seek_to(file, member)
                self._deflated = member if member.is_deflated else None
        except OSError as error:
            raise self._unreadable(error.strerror) from error
        if self._deflated and self.size > MAX_DEFLATED_BYTES:
            raise DataError(
                f"{path} is compressed and past the limit of 1 GiB for reading such a file at random. "
                "Unpack the archive, or pack it without compression: `zip -0 -r` or `tar -cf`."
            )

    def read(self, start: int, count: int) -> bytes:
        """Fewer than `count` bytes only at the end of the file."""
        if (count := min(count, self.size - start)) <= 0:
            return b""
        try:
            with open_unchanged(self._file, self._status) as file:
                if self._deflated:
                    return self._inflate(file, start, count)
                file.seek(self._start + start)
                return file.read(count)
        except OSError as error:
            raise self._unreadable(error.strerror) from error
        except zlib.error as error:
            raise self._unreadable("Its bytes in the archive are damaged") from error

    def as_file(self, start: int = 0, count: int | None = None) -> io.RawIOBase:
        """All or a range, for a reader that wants a file. It has a position of its own."""
        return _RangesFile(self, start, self.size - start if count is None else count)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_states": []}

    def _inflate(self, file: BinaryIO, start: int, count: int) -> bytes:
        states = self._states = self._states or self._find_states(file)
        position, offset, state = states[bisect_right(states, start, key=lambda each: each[0]) - 1]
        inflater, content = state.copy(), bytearray()
        file.seek(offset)
        while position + len(content) < start + count and (packed := file.read(_CHUNK_BYTES)):
            content += inflater.decompress(packed)
        return bytes(content[start - position : start - position + count])

    def _find_states(self, file: BinaryIO) -> list[tuple[int, int, "_Decompress"]]:
        """Places to start from: the position in the member, that in the archive, and the unpacker's state there."""
        assert self._deflated is not None
        inflater, position, crc = zlib.decompressobj(-zlib.MAX_WBITS), 0, 0
        states = [(0, file.seek(self._start), inflater.copy())]
        while not inflater.eof and position <= self.size and (packed := file.read(_CHUNK_BYTES)):
            content = inflater.decompress(packed)
            position, crc = position + len(content), zlib.crc32(content, crc)
            if position - states[-1][0] >= max(self.size // _MOST_STATES, _LEAST_SPACING) and not inflater.eof:
                states.append((position, file.tell(), inflater.copy()))
        if (position, crc) != (self.size, self._deflated.crc):
            raise zlib.error
        return states

    def _unreadable(self, cause: str | None) -> DataError:
        return DataError(f"cannot read {self.path}: {cause}. Check the path and permissions, or restore the file.")


class _RangesFile(io.RawIOBase):
    def __init__(self, ranges: FileRanges, start: int, size: int) -> None:
        self._ranges, self._start, self._size, self._position = ranges, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self._size - self._position
        content = self._ranges.read(self._start + self._position, left if size < 0 else min(size, left))
        self._position += len(content)
        return content

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
