"""Fetch a URL into the cache, whole or not at all, and check checksums."""

import hashlib
import re
from base64 import b64encode
from collections.abc import Iterator
from http.client import HTTPException, IncompleteRead, InvalidURL, responses
from pathlib import Path
from string import punctuation
from urllib.parse import quote, unquote_to_bytes, urlsplit
from urllib.request import BaseHandler, Request, build_opener

from visgraft.core.console import progress
from visgraft.core.errors import WeightsError
from visgraft.core.files import atomic_path, cache_folder
from visgraft.core.urls import HIDDEN, bare_url, has_hidden_parts
from visgraft.weights.retries import http_status, seconds_asked, with_retries

_TIMEOUT_SECONDS = 15


class DownloadError(WeightsError):
    """A server cannot be reached, or did not send the file."""


class _Logins(BaseHandler):
    """Takes the login out of a URL, and sends it to that scheme, host and port alone, wherever redirects lead."""

    handler_order = 100  # Before urllib makes a header of the host.

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], bytes] = {}

    def http_request(self, request: Request) -> Request:
        parts = urlsplit(request.full_url)
        login, _, host = parts.netloc.rpartition("@")
        origin = (parts.scheme, host.lower())
        if login:
            self._known[origin] = b64encode(unquote_to_bytes(login if ":" in login else f"{login}:"))
        if origin in self._known:
            request.add_unredirected_header("Authorization", f"Basic {self._known[origin].decode()}")
        path, query = (quote(part, punctuation, errors="surrogateescape") for part in (parts.path, parts.query))
        request.full_url = parts._replace(netloc=host, path=path, query=query, fragment="").geturl()
        return request

    https_request = http_request


def download(url: str, checksum: str | None = None) -> Path:
    """Return the cached copy of `url`, fetching it if there is none or if it fails the checksum."""
    url = url.strip()
    name = bare_url(url)
    if has_hidden_parts(url):
        raise DownloadError(
            f"cannot download {name}: its login or query is {HIDDEN}, as a run's files store it. "
            "Give the whole URL again, or the path of a local copy."
        )
    if has_hidden_parts(name):
        raise DownloadError(
            "cannot download the URL: it is unclear where its login ends. Write / ? # in a password as %2F %3F %23 "
            "and an @ after the host as %40, or give the path of a local copy."
        )
    path = cache_folder("weights") / _cached_name(url, name)
    expected = None if checksum is None else _parse_checksum(checksum)
    if path.is_file() and (expected is None or _sha256(path).startswith(expected)):
        return path

    def fetch() -> None:
        with atomic_path(path) as partial:
            with partial.open("wb") as file:
                file.writelines(_receive(url, name))
            verify_checksum(partial, checksum, name)

    try:
        with_retries(fetch, name)
    except DownloadError as error:
        raise DownloadError(str(error)) from None  # A traceback would show its cause, which may quote the URL.
    return path


def verify_checksum(path: Path, checksum: str | None, name: str) -> None:
    """`checksum` is the file's SHA-256 in hex, or at least its first 8 digits, with or without "sha256:"."""
    if checksum is not None and not (actual := _sha256(path)).startswith(_parse_checksum(checksum)):
        raise WeightsError(
            f"{name} fails its checksum: its SHA-256 is {actual}, not {checksum}. "
            "The file is damaged or is another one. Check the source and the checksum."
        )


def _cached_name(url: str, name: str) -> str:
    # The query may choose the file, so it counts. A password does not, and could be guessed from its digest.
    key = re.sub(r"^([^/]*//[^/?#:]*):[^/?#]*@", r"\1@", url)
    readable = re.sub(r"[^\w.-]", "_", name.rpartition("/")[2])[-80:]
    return f"{hashlib.sha256(key.encode(errors='surrogateescape')).hexdigest()[:16]}-{readable}"


def _receive(url: str, name: str) -> Iterator[bytes]:
    """A generator, so that the network's errors are told apart from the disk's."""
    # The Hub's client would refuse every host under HF_HUB_OFFLINE, and it and pooch print a signed link's key.
    try:
        request = Request(url, headers={"User-Agent": "visgraft"})
        with build_opener(_Logins).open(request, timeout=_TIMEOUT_SECONDS) as response:
            total = int(response.headers.get("Content-Length") or 0)
            received = 0
            with progress(f"downloading {name.rpartition('/')[2]}", total) as advance:
                while chunk := response.read(2**20):
                    received += len(chunk)
                    advance(len(chunk))
                    yield chunk
            if received < total:
                raise ConnectionResetError(f"it broke off after {received:,} of {total:,} bytes")
    except (OSError, HTTPException, ValueError) as error:
        raise DownloadError(f"cannot download {name}: {_explain(error)}, or give the path of a local copy.") from error


def _explain(error: Exception) -> str:
    """The cause and the fix. Only the system's words are passed on: those of urllib and of servers quote the URL."""
    if status := http_status(error):
        fix = "Check the address"
        if status in (401, 403):
            fix = "Check the login, and that a signed link has not expired"
        elif status == 429 or status >= 500:
            fix = f"Try again in {seconds} s" if (seconds := seconds_asked(error)) > 0 else "Try again later"
        return f"the server answered {status} ({responses.get(status, 'unknown')}). {fix}"
    if isinstance(error, InvalidURL | ValueError) and not isinstance(error, OSError):
        return "it is no valid URL, or leads to none. Check the address"
    cause = "it broke off" if isinstance(error, IncompleteRead) else "the answer is not HTTP"
    return f"{error if isinstance(error, OSError) else cause}. Check the address and the network"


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
