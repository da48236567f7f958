import errno

import pytest

from visgraft import VisgraftError
from visgraft.core.files import atomic_path, write_text


@pytest.mark.parametrize(
    ("failure", "seen"),
    [(OSError(errno.ENOSPC, "No space left"), VisgraftError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, failure, seen):
    write_text(tmp_path / "new" / "a.txt", "old")
    with pytest.raises(seen), atomic_path(tmp_path / "new" / "a.txt") as partial:
        partial.write_text("ne")
        raise failure
    assert {path.name: path.read_text() for path in (tmp_path / "new").iterdir()} == {"a.txt": "old"}
