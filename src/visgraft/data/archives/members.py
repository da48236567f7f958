"""Listing the members of a zip or tar file, and refusing those that a folder of data has no use for."""

import re
import stat
import struct
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from visgraft.core.errors import DataError

MAX_MEMBERS = 50_000_000
MAX_DEPTH = 100
MAX_HEADER_BYTES = 2**15
# Either alone is harmless: text packs well, and a large set of photos does not shrink.
MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO = 2**30, 200

ARCHIVE_SUFFIXES = (
    ".zip",
    ".tar",
    ".tgz",
    ".tbz2",
    ".txz",
    ".tar.gz",
    ".tar.bz2",
    ".tar.xz",
    ".tar.zst",
    ".7z",
    ".rar",
)

_COMPRESSED = re.compile(rb"\x1f\x8b|BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd")
_ABSOLUTE = re.compile("/|[A-Za-z]:/")
_ENCRYPTED_FLAG, _UTF8_FLAG, _UNICODE_NAME_FIELD = 0x1, 0x800, 0x7075
_REPACK = "Unpack the archive and give the folder, or pack the folder again"


class Member(NamedTuple):
    """A file, or a folder if `name` ends with a slash. In a zip, `offset` is that of the header before the bytes."""

    name: str
    offset: int
    size: int
    packed_size: int
    crc: int = 0
    is_deflated: bool = False


def archive_kind(file: BinaryIO, path: str) -> str | None:
    """Tell "zip" from "tar" by the first bytes. An archive that cannot be read at random is refused."""
    head, name = file.read(512), path.lower()
    if head[257:262] == b"ustar":
        return "tar"
    # Workbooks and model files are zips too, and have better messages of their own.
    if head.startswith((b"PK\3\4", b"PK\5\6")) and not name.endswith((".xlsx", ".ods", ".npz", ".pt", ".pth")):
        return "zip"
    if not name.endswith(ARCHIVE_SUFFIXES):
        return None
    if _COMPRESSED.match(head):
        raise DataError(
            f"{path} is a compressed tar, which cannot be read at random. Unpack it with `tar -xf` and give the "
            "folder, or pack that without compression: `tar -cf data.tar FOLDER`, or as a zip."
        )
    if name.endswith((".7z", ".rar")):
        raise DataError(f"{path} is neither a zip nor a tar file. {_REPACK} as one of those.")
    return "zip" if name.endswith(".zip") else "tar"


def unpacked_limit(size: int) -> int:
    """The most that a file of `size` bytes may unpack to."""
    return max(MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO * size)


def list_members(file: BinaryIO, kind: str, path: str) -> Iterator[Member]:
    """The members in the archive's order, with plain relative names. `path` is for messages."""
    room = unpacked_limit(size := file.seek(0, 2))
    file.seek(0)
    try:
        for count, member in enumerate((_zip_members if kind == "zip" else _tar_members)(file, path)):
            if (room := room - member.size) < 0:
                raise DataError(
                    f"{path} unpacks past the limit of 1 GiB and {MAX_UNPACKED_RATIO} times its own size. "
                    "If you trust it, unpack it and give the folder."
                )
            if count == MAX_MEMBERS:
                raise DataError(f"{path} is past the limit of {MAX_MEMBERS:,} members. Divide it into shards.")
            if not 0 <= member.offset <= member.offset + member.packed_size <= size:
                raise EOFError(f"it ends before {member.name}")
            yield member
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, ValueError, NotImplementedError, RecursionError) as error:
        raise DataError(f"{path} is damaged or cut short ({error}). Download or pack it again.") from error


def _zip_members(file: BinaryIO, path: str) -> Iterator[Member]:
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            if archive.getinfo(info.filename).CRC != info.CRC:
                raise DataError(f"{path} holds two different files called {info.filename}. {_REPACK} with one.")
            name = _plain_name(_zip_name(info, path), path, is_folder=info.filename.endswith(("/", "\\")))
            if stat.S_ISLNK(info.external_attr >> 16):
                raise _link(name, path)
            if info.flag_bits & _ENCRYPTED_FLAG:
                raise DataError(f"{path}: {name} is encrypted. {_REPACK} without a password.")
            if info.file_size and info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise DataError(
                    f"{path}: {name} is compressed by another method than Deflate. {_REPACK} with `zip -r`."
                )
            is_deflated = info.compress_type == zipfile.ZIP_DEFLATED
            yield Member(name, info.header_offset, info.file_size, info.compress_size, info.CRC, is_deflated)


def _zip_name(info: zipfile.ZipInfo, path: str) -> str:
    """macOS and Linux write UTF-8 without saying so, and Windows' tools put it in a field of its own."""
    if info.flag_bits & _UTF8_FLAG or info.orig_filename.isascii():
        return info.filename
    written, extra = info.orig_filename.encode("cp437"), info.extra
    while len(extra) >= 4:
        field, length = struct.unpack_from("<HH", extra)
        if field == _UNICODE_NAME_FIELD and extra[5:9] == zlib.crc32(written).to_bytes(4, "little"):
            written = extra[9 : 4 + length]
        extra = extra[4 + length :]
    with suppress(UnicodeDecodeError):
        return written.decode()
    # The zip does not say which code page it has. Read as the Western one, most others give signs in place of letters.
    folder = info.filename.replace("\\", "/").rpartition("/")[0].rpartition("/")[2]
    if not all(sign.isascii() or unicodedata.name(sign, "").startswith("LATIN") for sign in folder):
        raise DataError(
            f"{path} has names in an old encoding that it does not state, so a folder reads {folder!r:.60}. "
            "Unpack it on a system in its language and give the folder, or pack it again with UTF-8 names."
        )
    return info.filename


class _Headers:
    """A file for tarfile, which would read an extended header of whatever size that claims."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell

    def read(self, count: int) -> bytes:
        if not 0 <= count <= MAX_HEADER_BYTES:
            raise ValueError("a member's header is past the limit of 32 KiB")
        return self._file.read(count)


def _tar_members(file: BinaryIO, path: str) -> Iterator[Member]:
    with tarfile.open(fileobj=_Headers(file), mode="r:", encoding="utf-8") as archive:  # type: ignore[call-overload]
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep a kilobyte for each.
            name = _plain_name(info.name, path, is_folder=info.isdir())
            if info.issym() or info.islnk():
                raise _link(name, path)
            if info.issparse() or not (info.isfile() or info.isdir()):
                raise DataError(f"{path}: {name} is not a plain file. Pack the folder again without it.")
            size = info.size if info.isfile() else 0
            yield Member(name, info.offset_data, size, size)
        # tarfile takes a damaged or missing header for the end, and would lose the rest without a word.
        file.seek(archive.offset)
        if not (rest := file.read(2**22)) or rest.strip(b"\0"):
            raise EOFError(f"there is neither a member nor the end at byte {archive.offset}")


def _plain_name(written: str, path: str, *, is_folder: bool) -> str:
    name = written.replace("\\", "/")
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if parts and (".." in parts or _ABSOLUTE.match(name)):
        raise DataError(f"{path}: the path {written!r:.200} leaves the archive. Pack the folder with relative paths.")
    if len(parts) > MAX_DEPTH:
        raise DataError(f"{path}: {written!r:.200} is past the limit of {MAX_DEPTH} levels. Pack a flatter folder.")
    if is_folder or not parts:
        return "/".join(parts) + "/"
    if name.lower().endswith(ARCHIVE_SUFFIXES) and not parts[-1].startswith("._"):
        raise DataError(f"{path} holds another archive, {name}. Unpack the outer one, and give what it holds.")
    return "/".join(parts)


def _link(name: str, path: str) -> DataError:
    return DataError(
        f"{path}: {name} is a link. Pack the files themselves: `tar -ch --hard-dereference`, or `zip -r` without -y."
    )
