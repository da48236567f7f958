import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle
from sklearn.linear_model import LogisticRegression

from visgraft.tasks.multilabel import head
from visgraft.tasks.multilabel.head import fit_tags, platt_scaling
from visgraft.tasks.multilabel.metrics import choose_threshold, tag_metrics
from visgraft.tasks.ridge import Ridge


@given(st.integers(0, 10_000))
def test_metrics_are_scikit_learns_with_ties_and_absent_tags(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 30)
    truth = rng.random((count, 5)) < [0.9, 0.5, 0.1, 0.03, 0]
    truth[0, :2] = True
    probabilities, thresholds = rng.random((count, 5)).round(rng.integers(1, 4)), rng.random(5).round(1)
    found = tag_metrics(truth, probabilities, thresholds, list("abcde"))
    shown = truth.any(axis=0)
    wanted, given_ = truth[:, shown], (probabilities >= thresholds)[:, shown]
    assert list(found["per_class"]) == [name for name, is_shown in zip("abcde", shown, strict=True) if is_shown]
    assert found["map"] == pytest.approx(oracle.average_precision_score(wanted, probabilities[:, shown]))
    assert found["f1"] == pytest.approx(oracle.f1_score(wanted, given_, average="macro", zero_division=0))
    columns = oracle.precision_recall_fscore_support(wanted, given_, zero_division=0)
    for name, expected in zip(("precision", "recall", "f1", "images"), columns, strict=True):
        assert [row[name] for row in found["per_class"].values()] == pytest.approx(expected)


def test_a_rare_tag_gets_a_threshold_that_does_better_on_new_images_than_a_half():
    rng = np.random.default_rng(0)
    probabilities = 1 / (1 + np.exp(-rng.normal(-4.5, 1.8, (2, 20_000))))
    (seen, new) = rng.random(probabilities.shape) < probabilities
    threshold = choose_threshold(seen[:3000], probabilities[0, :3000])
    f1 = {each: oracle.f1_score(new, probabilities[1] >= each) for each in (threshold, 0.5, *np.linspace(0.05, 0.4, 8))}
    assert f1[threshold] > f1[0.5] + 0.05 and f1[threshold] > max(f1.values()) - 0.03


def test_a_threshold_follows_a_model_that_is_not_calibrated_and_never_gives_noise_to_every_image():
    wanted = np.arange(200) < 50
    assert choose_threshold(wanted, np.where(wanted, 0.31, 0.27)) == 0.31
    assert choose_threshold(wanted, np.where(wanted, 0.99, 0.01)) == 0.5
    assert choose_threshold(np.arange(200) < 1, np.full(200, 0.005)) == 0.5


def test_platt_scaling_is_scikit_learns_logistic_regression_on_platts_targets():
    rng = np.random.default_rng(1)
    truth = rng.random((400, 4)) < [0.5, 0.1, 0.01, 0.3]
    scores = rng.normal(truth * [0.5, 0.2, 0.6, 5], 0.1)
    for column, (slope, offset) in enumerate(
        zip(*platt_scaling(*map(torch.tensor, (scores, truth * 1.0))), strict=True)
    ):
        positives = truth[:, column].sum()
        soft = np.where(truth[:, column], (positives + 1) / (positives + 2), 1 / (400 - positives + 2))
        twice, both = np.tile(scores[:, [column]], (2, 1)), np.repeat([1, 0], 400)
        fit = LogisticRegression(C=1e12, tol=1e-10).fit(twice, both, sample_weight=np.concatenate([soft, 1 - soft]))
        assert (slope.item(), offset.item()) == pytest.approx((fit.coef_.item(), fit.intercept_.item()), rel=1e-3)


def test_the_head_is_calibrated_on_new_images_though_it_has_more_features_than_samples(monkeypatch):
    monkeypatch.setattr(head, "COLUMNS_AT_ONCE", 2)
    rng = np.random.default_rng(2)
    truth = rng.random((2300, 5)) < [0.4, 0.2, 0.1, 0, 1]
    features = rng.normal(truth @ rng.normal(0, 0.15, (5, 400)), 1)
    truth[0, 3] = True
    fitted = fit_tags(Ridge(torch.tensor(features[:300])), torch.tensor(truth[:300]).float())
    probabilities = (torch.tensor(features[300:]) @ fitted.weight.T + fitted.bias).sigmoid().numpy()
    np.testing.assert_allclose(probabilities.mean(axis=0), truth[300:].mean(axis=0), atol=0.04)
    given_ = probabilities >= fitted.settled["thresholds"]
    assert oracle.f1_score(truth[300:, :3], given_[:, :3], average=None).min() > 0.45
    # A tag that was seen once, and one that is on every image.
    assert given_[:, 3].mean() < 0.01 and given_[:, 4].all()
