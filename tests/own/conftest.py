from functools import cache

import pytest
from own_support import draw_for, train_own


@pytest.fixture(scope="session")
def data_for(tmp_path_factory):
    return cache(lambda task: draw_for(task, tmp_path_factory.mktemp(task) / "data"))


@pytest.fixture(scope="session")
def unbroken(data_for, tmp_path_factory):
    """For a task, the result of a run with all four of a user's objects."""
    return cache(lambda task: train_own(task, data_for(task), tmp_path_factory.mktemp("unbroken")))
