"""The lines of a table that is text."""

from collections.abc import Generator
from pathlib import Path

from visgraft.core.errors import DataError

MAX_LINE_CHARACTERS = 2**20


def text_lines(table: Path) -> Generator[str, None, None]:
    """Yield each line with its ending."""
    try:
        with table.open(encoding="utf-8-sig", newline="") as file:
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise DataError(f"{table} has a line of over {MAX_LINE_CHARACTERS:,} characters. It is no table.")
                yield line
    except UnicodeDecodeError as error:
        raise DataError(f"{table} is not UTF-8 text. Save it as UTF-8 (CSV UTF-8 in Excel).") from error
    except OSError as error:
        raise DataError(f"cannot read {table}: {error.strerror or error}. Check the path and permissions.") from error
