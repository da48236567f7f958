import numpy as np
import pytest
import torch
from sklearn import metrics as oracle

from visgraft.tasks.classify.calibration import FACTORS, calibration_error, confidence_at_each_factor, fit_factor
from visgraft.tasks.classify.metrics import class_metrics


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("seed", range(5))
def test_the_figures_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    labels, predicted = rng.choice([0, 1, 3, 4], 50, p=[0.7, 0.1, 0.1, 0.1]), rng.integers(0, 4, 50)
    found, shown = class_metrics(labels, predicted, rng.random(50), "abcdef"), np.unique(labels)
    assert found["accuracy"] == pytest.approx(oracle.accuracy_score(labels, predicted))
    assert found["balanced_accuracy"] == pytest.approx(oracle.balanced_accuracy_score(labels, predicted))
    assert found["f1"] == pytest.approx(oracle.f1_score(labels, predicted, labels=shown, average="macro"))
    columns = oracle.precision_recall_fscore_support(labels, predicted, labels=shown, zero_division=0)
    assert list(found["per_class"]) == ["abcdef"[at] for at in shown]
    np.testing.assert_allclose([list(row.values()) for row in found["per_class"].values()], np.transpose(columns))


def test_the_calibration_error_weighs_each_bins_gap():
    confidences, is_right = np.array([0.9] * 6 + [0.5] * 2), np.array([True] * 3 + [False] * 3 + [True] * 2)
    assert calibration_error(confidences, is_right) == pytest.approx((6 * 0.4 + 2 * 0.5) / 8)


def drawn(count, factor, seed=0):
    """Scores that `factor` makes calibrated, and whether each answer is right."""
    generator = torch.Generator().manual_seed(seed)
    true = 3 * torch.randn(count, 5, generator=generator)
    labels = torch.multinomial(true.softmax(dim=1), 1, generator=generator)[:, 0]
    return true / factor, (true.argmax(dim=1) == labels).numpy()


@pytest.mark.parametrize("factor", [0.2, 1, 3])
def test_the_factor_that_calibrates_is_found(factor):
    scores, is_right = drawn(4000, factor)
    at_each = confidence_at_each_factor(scores)
    chosen, left_out = fit_factor(at_each.numpy(), is_right)
    assert FACTORS[chosen] == pytest.approx(factor, rel=0.15) and calibration_error(left_out, is_right) < 0.03
    torch.testing.assert_close(at_each[:, chosen], (scores * FACTORS[chosen]).softmax(dim=1).amax(dim=1))


def test_no_image_has_a_say_in_the_confidence_that_it_is_judged_by():
    scores, is_right = drawn(25, 2)
    at_each = confidence_at_each_factor(scores).numpy()
    factors = [fit_factor(np.delete(at_each, at, 0), np.delete(is_right, at))[0] for at in range(25)]
    assert len(set(factors)) > 1
    assert fit_factor(at_each, is_right)[1].tolist() == at_each[range(25), factors].tolist()


def test_a_few_right_answers_do_not_make_a_model_certain():
    at_each = confidence_at_each_factor(torch.tensor([[1.0, 0.0]] * 4)).numpy()
    assert 0.74 < at_each[0, fit_factor(at_each, np.ones(4, bool))[0]] < 0.85
