import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from visgraft.core.errors import ModelError
from visgraft.models import ModelSpec
from visgraft.tasks.review import Reviewer, centres_of, distances_from, familiar_by, risks_of, threshold_for


def answers(rng, count, honesty=1.0):
    confidences = 1 - rng.beta(0.3, 3, count)
    return confidences, rng.random(count) > (1 - confidences) / honesty


@pytest.mark.parametrize("count", [60, 500])
@pytest.mark.parametrize("honesty", [1.0, 0.5])
def test_on_new_images_the_error_of_the_unmarked_keeps_to_the_limit(count, honesty):
    rng = np.random.default_rng(0)
    confidences, is_right = answers(rng, 50_000, honesty)
    thresholds = [threshold_for(risks_of(*answers(rng, count, honesty)), 0.03) for _ in range(100)]
    errors = [1 - is_right[confidences >= each].mean() for each in thresholds if each is not None]
    assert len(errors) > 90 and 0.015 < np.mean(errors) < 0.034


def test_a_model_that_errs_when_it_is_surest_has_no_threshold():
    risks = risks_of(np.array([1.0, 1.0, 1.0, 0.6]), np.array([True, False, True, True]))
    assert threshold_for(risks, 0.1) is None and threshold_for(risks, 0.5) <= 0.6


def test_a_flawless_validation_does_not_mark_all_that_is_less_sure_than_it():
    assert threshold_for(risks_of(np.full(50, 0.9999), np.ones(50, bool)), 0.02) == 0.98


def test_too_few_images_vouch_for_no_answer_that_is_less_sure_than_the_limit():
    risks = risks_of(np.array([0.999] * 14 + [0.8]), np.ones(15, bool))
    assert threshold_for(risks, 0.02) == 0.98 and threshold_for(risks, 0.1) < 0.8


def clusters(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return 4 * torch.eye(32)[torch.arange(count) % 5] + torch.randn(count, 32, generator=generator) * 0.3


@pytest.mark.parametrize("count", [3, 12, 400])
def test_no_centre_is_the_features_of_one_image(count):
    features = torch.cat([clusters(count, 0), -torch.ones(1, 32)])
    assert (centres_of(features, 5) @ F.normalize(features).T).max() < 0.995


def noted(centres, features):
    return {"distances": distances_from(centres, features).numpy(), "contrasts": np.ones(len(features))}


def spec_of(train, val):
    centres = centres_of(train, 5)
    familiar = familiar_by(centres, noted(centres, train)["distances"], noted(centres, val))
    return ModelSpec(model="m", classes=["a"], familiar=familiar, risks=risks_of(np.ones(9), np.ones(9, bool)))


@pytest.mark.parametrize("validated", [8, 200])
def test_strangers_are_unfamiliar_and_few_others_are(validated):
    reviewer = Reviewer(spec_of(clusters(200, 0), clusters(validated, 1)), None, "m")
    usual, strange = (
        reviewer.marks(noted(reviewer.centres, each), None) for each in (clusters(1000, 2), clusters(50, 3).roll(9, 1))
    )
    assert usual[1].count("unfamiliar") < 80 and set(strange[1]) == {"unfamiliar"}
    assert 0 < np.median(usual[0]) < 0.1 and 0.5 < min(strange[0]) <= max(strange[0]) < 1


@pytest.mark.parametrize(
    ("part", "damage"),
    [
        ("familiar", {"centres": "AAAA"}),
        ("familiar", {"centres": "?x"}),
        ("familiar", {"limit": -1}),
        ("risks", {"errors": []}),
    ],
)
def test_the_description_comes_back_whole_and_damage_is_named(part, damage):
    spec = spec_of(clusters(40, 0), clusters(9, 1))
    assert ModelSpec.from_metadata(spec.to_metadata(), "m") == spec
    content = json.loads(spec.to_metadata()["visgraft"])
    content[part] |= damage
    with pytest.raises(ModelError, match="the description in m is damaged"):
        ModelSpec.from_metadata({"visgraft": json.dumps(content)}, "m")
