import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge as Oracle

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
    expected = Oracle([0.1, 3.0]).fit(inputs, targets).predict(inputs)
    np.testing.assert_allclose(features @ weight.T.numpy() + bias.numpy(), expected, **close)

    others = ~np.eye(count, dtype=bool)
    expected = [Oracle(0.1).fit(inputs[rest], targets[rest]).predict(inputs[~rest])[0] for rest in others]
    np.testing.assert_allclose(ours.left_out(torch.tensor(targets), 0.1), expected, **close)


def test_features_that_never_change_give_the_mean():
    weight, bias = Ridge(torch.ones(5, 3)).solve(torch.arange(5.0)[:, None], 1.0)
    assert not weight.any() and bias.tolist() == [2.0]
