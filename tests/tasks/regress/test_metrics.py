import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle

from visgraft.tasks.regress.head import fit_values
from visgraft.tasks.regress.metrics import value_metrics


@given(st.integers(0, 10_000))
def test_metrics_are_scikit_learns_even_where_the_truth_is_constant(seed):
    rng = np.random.default_rng(seed)
    truth = rng.normal([1e6, 0, 3, 4], [1e5, 1e-4, 0, 0], (rng.integers(2, 30), 4))
    predicted = rng.normal(truth, [1e5, 1e-5, 1, 0]).astype(np.float32)
    found = value_metrics(truth, predicted, list("abcd"))
    functions = {"mae": oracle.mean_absolute_error, "rmse": oracle.root_mean_squared_error, "r2": oracle.r2_score}
    for name, function in functions.items():
        assert found[name] == pytest.approx(function(truth, predicted.astype(float)))
        each = function(truth, predicted.astype(float), multioutput="raw_values")
        assert [row[name] for row in found["per_target"].values()] == pytest.approx(each)


def test_the_logarithm_is_taken_only_where_it_predicts_better():
    """Both of the first two targets are positive and as skewed, so their values alone could not tell."""
    rng = np.random.default_rng(0)
    features = np.column_stack([rng.normal(0, 1, 400), rng.lognormal(0, 1, 400), rng.normal(0, 1, (400, 20))])
    values = torch.tensor(np.column_stack([1e6 * np.exp(features[:, 0]), features[:, 1] / 1e6, features[:, 2]]))
    features = torch.tensor(features)
    weight, bias, scale = fit_values(features[:200].float(), values[:200])
    assert scale.log == (True, False, False)
    errors = (scale.restore(features[200:] @ weight.T + bias) - values[200:]).abs().mean(dim=0)
    assert (errors < values.std(dim=0) / 100).all()
