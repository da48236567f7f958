import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle

from visgraft.models.output_scale import OutputScale
from visgraft.tasks.regress.head import fit_values, plain_scale
from visgraft.tasks.regress.metrics import value_metrics
from visgraft.tasks.regress.task import REGRESS
from visgraft.tasks.ridge import Ridge


def fit(features, values):
    head = fit_values(Ridge(features), values)
    return head.weight, head.bias, OutputScale(**{name: tuple(each) for name, each in head.settled.items()})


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
    weight, bias, scale = fit(features[:200].float(), values[:200])
    assert scale.log == (True, False, False)
    errors = (scale.restore(features[200:] @ weight.T + bias) - values[200:]).abs().mean(dim=0)
    assert (errors < values.std(dim=0) / 100).all()


def test_one_image_has_no_r2():
    found = value_metrics(np.array([[2.0]]), np.array([[3.0]]), ["a"])
    assert found == {"mae": 1, "rmse": 1, "count": 1, "per_target": {"a": {"mae": 1, "rmse": 1}}}


def test_each_target_has_the_same_say_in_the_choice_of_model():
    def merit(*errors):
        return REGRESS.metrics[0].merit(value_metrics(np.zeros((1, 2)), np.array([errors]), ["price", "share"]))

    assert merit(1e6, 0) > merit(0.9e6, 1e-4) > merit(1e6, 1e-4) > merit(0.9e6, 1.9e-4)


def error_of_fit(make, spoil=lambda values: None):
    """On new samples, of a fit on 100 whose values `spoil` has changed. `make` turns an even spread into values."""
    rng = np.random.default_rng(0)
    hidden = rng.uniform(-1, 1, 400)
    features = torch.tensor(hidden[:, None] * rng.normal(0, 1, 30) + rng.normal(0, 0.2, (400, 30)))
    values = torch.tensor(make(hidden))[:, None]
    spoil(values)
    weight, bias, scale = fit(features[:100], values[:100])
    return (scale.restore(features[100:] @ weight.T + bias) - values[100:]).abs().mean()


@pytest.mark.parametrize("make", [lambda x: 7 * x, lambda x: 7 * x + 9, lambda x: np.exp(4 * x) / 10 - 3])
@pytest.mark.parametrize("wrong", [[50], [9999], [-3.4e38], [-999] * 12, [60, -150, 400, 1e3, 1e9]])
def test_outliers_cost_no_more_than_their_samples(make, wrong):
    def spoil(values):
        values[: len(wrong), 0] = torch.tensor(wrong, dtype=torch.float64)

    assert error_of_fit(make, spoil) < 1.2 * error_of_fit(make)


@pytest.mark.parametrize("wrong", [0, -1, 1e-30])
def test_a_few_values_without_a_logarithm_do_not_rule_it_out(wrong):
    def make(hidden):
        return 1e5 * np.exp(6 * hidden)

    assert error_of_fit(make, lambda values: values[:2].fill_(wrong)) < 1.3 * error_of_fit(make)


def test_far_values_that_the_features_explain_are_learnt():
    rng = np.random.default_rng(0)
    features = torch.tensor(np.column_stack([np.arange(200) % 10 == 0, rng.normal(0, 1, (200, 5))]))
    values = 1000 * features[:, :1] + features[:, 1:2]
    weight, bias, scale = fit(features[:100], values[:100])
    assert (scale.restore(features[100:] @ weight.T + bias) - values[100:]).abs().max() < 10


def test_an_outlier_does_not_set_the_scale_of_a_head_that_is_not_fitted():
    scale = plain_scale(torch.tensor([[-1.0], [1.0]] * 10 + [[9999.0]], dtype=torch.float64))
    assert (scale.centre, scale.spread) == ((0,), (1,))
