import errno

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from visgraft.augment.backends.fused.kernel import cached


def twice(number):
    return 2 * number


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Calls a kernel as a new process would, and gives whether it came from the cache."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def call():
        kernel = cached(numba.njit(twice))
        assert kernel(21) == 42
        return bool(kernel.stats.cache_hits)

    return call


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_cache_cut_short_is_made_again(start, tmp_path, suffix, share):
    start()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    assert [start(), start()] == [False, True]


def test_a_full_disk_costs_only_the_cache(start, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_save_data", full)
    assert [start(), start()] == [False, False] and "NUMBA_CACHE_DIR" in caplog.text
