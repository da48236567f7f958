import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from visgraft.tasks.classify import head
from visgraft.tasks.classify.head import fit_classes
from visgraft.tasks.ridge import PENALTIES, Ridge


def clusters(counts, width=32, distance=1.0, seed=0):
    """Features and labels. The classes lie at the same places for any seed."""
    labels = np.repeat(np.arange(len(counts)), counts)
    centres = np.random.default_rng(99).normal(0, distance, (len(counts), width))
    return torch.tensor(np.random.default_rng(seed).normal(centres[labels] + 2, 1)), torch.tensor(labels)


def fit(features, labels, *, weights=None, smoothing=0.0, groups=None, has_bias=True):
    return fit_classes(Ridge(features, groups, has_bias), labels, int(labels.max()) + 1, weights, smoothing)


def beliefs(fitted, features):
    return F.linear(features, fitted.weight, fitted.bias).softmax(dim=1)


def recalls(probabilities, labels):
    return (labels.bincount((probabilities.argmax(dim=1) == labels).double()) / labels.bincount()).tolist()


def test_it_is_as_right_and_as_honest_as_logistic_regression():
    (features, labels), (new, truth) = clusters([60] * 5, distance=0.4), clusters([400] * 5, distance=0.4, seed=1)
    fitted = fit(features, labels)
    found, expected = (
        beliefs(fitted, new),
        LogisticRegression(C=0.1, max_iter=1000).fit(features, labels).predict_proba(new),
    )
    accuracy = np.mean(recalls(found, truth))
    assert accuracy > np.mean(recalls(torch.tensor(expected), truth)) - 0.02
    assert log_loss(truth, found) < 1.1 * log_loss(truth, expected)
    assert found.max(dim=1).values.mean().item() == pytest.approx(accuracy, abs=0.04)
    assert np.mean(recalls(fitted.left_out, labels)) == pytest.approx(accuracy, abs=0.05)


@pytest.mark.parametrize("counts", [[20, 20, 1], [1, 1, 1], [1, 1], [5, 5], [4, 3, 2, 1], [1] * 10])
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_few_images_teach_each_of_their_classes(counts, has_bias):
    fitted = fit(*clusters(counts, 128, distance=2), has_bias=has_bias)
    new, truth = clusters([20] * len(counts), 128, distance=2, seed=1)
    assert min(recalls(beliefs(fitted, new), truth)) >= 0.9
    assert fitted.left_out.isfinite().all() and bool(fitted.bias.any()) == has_bias


def test_a_class_of_one_group_does_not_make_the_head_unsure_of_the_others():
    features, labels = clusters([30, 30, 6], distance=2)
    fitted = fit(features, labels, groups=np.minimum(np.arange(66), 60))
    new, truth = clusters([50, 50], distance=2, seed=1)
    assert beliefs(fitted, new).gather(1, truth[:, None]).mean() > 0.97


def test_rare_classes_are_found_as_often_as_by_logistic_regression_and_more_with_weights():
    counts = [300, 300, 12, 12, 12]
    (features, labels), (new, truth) = clusters(counts, distance=0.5), clusters([300] * 5, distance=0.5, seed=1)
    plain, weighted = (
        np.mean(recalls(beliefs(fit(features, labels, weights=weights), new), truth)[2:])
        for weights in (None, 1 / torch.tensor(counts))
    )
    oracle = torch.tensor(LogisticRegression(max_iter=1000).fit(features, labels).predict_proba(new))
    assert weighted - 0.05 > plain > np.mean(recalls(oracle, truth)[2:]) - 0.1


def test_a_class_of_one_image_is_found_beside_large_ones():
    new, truth = clusters([100] * 3, 128, seed=1)
    assert min(recalls(beliefs(fit(*clusters([300, 300, 1], 128)), new), truth)) >= 0.9


def test_a_head_that_will_be_tuned_is_as_sure_as_the_smoothed_labels():
    features, labels = clusters([50] * 4, distance=3)
    sure = [beliefs(fit(features, labels, smoothing=each), features).max(dim=1).values.mean() for each in (0, 0.1)]
    assert sure[0] > 0.98 and sure[1].item() == pytest.approx(0.925, abs=0.02)


def test_the_work_on_many_classes_is_bounded(monkeypatch):
    monkeypatch.setattr(head, "COLUMNS_AT_ONCE", 16)
    monkeypatch.setattr(head, "_MOST_SCORES", 10_000)
    columns, scaled, left_out, loss = [], [], Ridge.left_out, F.cross_entropy
    monkeypatch.setattr(Ridge, "left_out", lambda *given: columns.append(given[1].shape[1]) or left_out(*given))
    monkeypatch.setattr(F, "cross_entropy", lambda odds, *a, **k: scaled.append(odds.numel()) or loss(odds, *a, **k))
    fitted = fit(*clusters([3] * 200, 128))
    # A few classes choose the penalty, each class is then fitted once, and a few images set the scale.
    assert max(columns) == 16 and sum(columns) == 16 * len(PENALTIES) + 200
    assert max(scaled) <= 10_000 and len(scaled) <= 40
    new, truth = clusters([2] * 200, 128, seed=1)
    assert np.mean(recalls(beliefs(fitted, new), truth)) > 0.95
