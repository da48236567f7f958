from collections import Counter
from functools import cache

import pytest
from ladder_support import Job, draw, save_weights

from visgraft.training.stepper import Stepper


@pytest.fixture(scope="session")
def job_for(tmp_path_factory):
    """Tests must change neither its data nor its weights."""

    @cache
    def data(task, **drawing):
        return draw(tmp_path_factory.mktemp(task), task, **drawing)

    @cache
    def weights(model):
        return save_weights(tmp_path_factory.mktemp("weights") / "start.safetensors", model)

    return lambda task="classify", model="test_vit", **drawing: Job(data(task, **drawing), weights(model), model)


@pytest.fixture
def inputs_seen(monkeypatch):
    """The number of steps for each shape of one input, in the order in which they came."""
    seen, take_step = Counter(), Stepper.step

    def step(stepper, number, batch, *rest):
        seen[tuple(batch.images.shape[1:])] += 1
        return take_step(stepper, number, batch, *rest)

    monkeypatch.setattr(Stepper, "step", step)
    return seen


@pytest.fixture
def keys_seen(monkeypatch):
    """Of the images that each stage trained on. Cached ones go by their index."""
    seen, take_step = [], Stepper.step

    def step(stepper, number, batch, *rest):
        if number == 0:
            seen.append(set())
        seen[-1].update(batch.keys)
        return take_step(stepper, number, batch, *rest)

    monkeypatch.setattr(Stepper, "step", step)
    return seen
