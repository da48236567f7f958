import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge as Oracle
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from visgraft.tasks import ridge
from visgraft.tasks.ridge import Ridge


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(("count", "width"), [(12, 30), (30, 5), (9, 9)])
def test_fits_and_left_out_predictions_are_scikit_learns(monkeypatch, count, width, is_large):
    monkeypatch.setattr(ridge, "_SMALL_PROBLEM", 0 if is_large else 1e10)
    rng = np.random.default_rng(count)
    features = rng.normal(3, 1, (count, width)) * rng.uniform(0.1, 9, width)
    features[:, 0] = 7
    targets = rng.normal(5, 2, (count, 2))
    ours = Ridge(torch.tensor(features))
    inputs, close = ours._inputs.double().numpy(), {"atol": 2e-3 if is_large else 1e-6}

    weight, bias = ours.solve(torch.tensor(targets), torch.tensor([0.1, 3.0]))
    expected = Oracle(np.array([0.1, 3.0])).fit(inputs, targets).predict(inputs)
    np.testing.assert_allclose(features @ weight.T.numpy() + bias.numpy(), expected, **close)

    others = ~np.eye(count, dtype=bool)
    expected = [Oracle(0.1).fit(inputs[rest], targets[rest]).predict(inputs[~rest])[0] for rest in others]
    np.testing.assert_allclose(ours.left_out(torch.tensor(targets), 0.1), expected, **close)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("has_intercept", [True, False])
@pytest.mark.parametrize(("count", "width"), [(14, 30), (40, 5)])
def test_a_group_is_predicted_as_by_a_refit_without_it(monkeypatch, count, width, has_intercept, is_large):
    monkeypatch.setattr(ridge, "_SMALL_PROBLEM", 0 if is_large else 1e10)
    rng = np.random.default_rng(count)
    # Of several sizes, in no order, and with gaps in their numbers.
    groups = rng.permutation(np.append(7 * rng.integers(0, count // 3, count - 1), 999))
    features = rng.normal(3, 1, (1000, width))[groups] + rng.normal(0, 0.3, (count, width))
    targets = rng.normal(5, 2, (count, 2))
    ours = Ridge(torch.tensor(features), groups, has_intercept)
    inputs, close = ours._inputs.double().numpy(), {"atol": 5e-3 if is_large else 1e-6}

    for penalty in (0.1, 10.0, 0.1):
        oracle = Oracle(penalty, fit_intercept=has_intercept)
        expected = cross_val_predict(oracle, inputs, targets, groups=groups, cv=LeaveOneGroupOut())
        np.testing.assert_allclose(ours.left_out(torch.tensor(targets), penalty), expected, **close)
    weight, bias = ours.solve(torch.tensor(targets), penalty)
    expected = oracle.fit(inputs, targets).predict(inputs)
    np.testing.assert_allclose(features @ weight.T.numpy() + bias.numpy(), expected, **close)
    assert bool(bias.any()) == has_intercept


def test_copies_in_one_group_do_not_pass_noise_off_as_signal():
    rng = np.random.default_rng(0)
    groups = np.arange(120) % 40
    features, targets = (torch.tensor(rng.normal(0, 1, (40, width))[groups]) for width in (60, 8))
    assert Ridge(features).best_penalty(targets) == min(ridge.PENALTIES)
    assert Ridge(features, groups).best_penalty(targets) >= 10


def test_features_that_never_change_give_the_mean():
    weight, bias = Ridge(torch.ones(5, 3)).solve(torch.arange(5.0)[:, None], 1.0)
    assert not weight.any() and bias.tolist() == [2.0]
