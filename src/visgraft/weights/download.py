"""Fetch a URL into the cache, whole or not at all, and check checksums."""

import hashlib
import re
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from visgraft.core.console import progress
from visgraft.core.errors import WeightsError
from visgraft.core.files import atomic_path, cache_folder

_TIMEOUT_SECONDS = 15


class DownloadError(WeightsError):
    """A server cannot be reached, or did not send the file."""


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def without_secrets(url: str) -> str:
    """The URL for messages and logs: a signed link carries its key in the query."""
    return re.sub(r"(?<=://)[^/]*@", "", re.split(r"[?#]", url)[0])


def download(url: str, checksum: str | None = None) -> Path:
    """Return the cached copy of `url`, fetching it if there is none or if it fails the checksum."""
    name = without_secrets(url)
    readable = re.sub(r"[^\w.-]", "_", name.rpartition("/")[2])[-80:]
    path = cache_folder("weights") / f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-{readable}"
    expected = None if checksum is None else _parse_checksum(checksum)
    if path.is_file() and (expected is None or _sha256(path).startswith(expected)):
        return path
    with atomic_path(path) as partial:
        with partial.open("wb") as file:
            file.writelines(_receive(url, name))
        verify_checksum(partial, checksum, name)
    return path


def verify_checksum(path: Path, checksum: str | None, name: str) -> None:
    """`checksum` is the file's SHA-256 in hex, or at least its first 8 digits, with or without "sha256:"."""
    if checksum is not None and not (actual := _sha256(path)).startswith(_parse_checksum(checksum)):
        raise WeightsError(
            f"{name} fails its checksum: its SHA-256 is {actual}, not {checksum}. "
            "The file is damaged or is another one. Check the source and the checksum."
        )


def _receive(url: str, name: str) -> Iterator[bytes]:
    """A generator, so that the network's errors are told apart from the disk's."""
    # The Hub's client would refuse every host under HF_HUB_OFFLINE, and it and pooch print a signed link's key.
    try:
        with urlopen(Request(url, headers={"User-Agent": "visgraft"}), timeout=_TIMEOUT_SECONDS) as response:
            total = int(response.headers.get("Content-Length") or 0)
            received = 0
            with progress(f"downloading {urlsplit(name).path.rpartition('/')[2]}", total) as advance:
                while chunk := response.read(2**20):
                    received += len(chunk)
                    advance(len(chunk))
                    yield chunk
            if received < total:
                raise HTTPException(f"it broke off after {received:,} of {total:,} bytes")
    except (OSError, HTTPException, ValueError) as error:
        raise DownloadError(
            f"cannot download {name}: {error}. Check the address and the network, or give the path of a local copy."
        ) from error


def _parse_checksum(checksum: str) -> str:
    digits = str(checksum).strip().lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{8,64}", digits):
        raise WeightsError(f"the checksum {checksum!r} is not a SHA-256. Give 8 to 64 hexadecimal digits.")
    return digits


def _sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise WeightsError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
