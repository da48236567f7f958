from contextlib import ExitStack

import pytest
from dense_support import TASKS, brief, dense_job


@pytest.fixture(scope="session", params=TASKS)
def task(request):
    return request.param


@pytest.fixture
def briefly():
    with ExitStack() as stack:
        yield [stack.enter_context(each) for each in brief()]


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    return {task: dense_job(tmp_path_factory.mktemp(task), task) for task in TASKS}


@pytest.fixture(scope="session")
def trained(jobs, tmp_path_factory):
    """For a task, the result of a head that has learnt the scenes. Tests must not change it."""
    results = {}

    def of(task):
        if task not in results:
            with brief(400)[0]:
                results[task] = jobs[task].but("image_size=64").train(tmp_path_factory.mktemp("run"))
        return results[task]

    return of
