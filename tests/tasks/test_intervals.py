import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score

from visgraft.data.targets.annotation import Annotation
from visgraft.tasks.detect.metrics import average_precision, resampled_ap
from visgraft.tasks.intervals import resampled, wilson
from visgraft.tasks.multilabel.metrics import resampled_map


@pytest.mark.parametrize(("hits", "count"), [(0, 1), (1, 1), (7, 7), (219, 225), (3, 1000)])
def test_wilsons_bounds_are_scipys(hits, count):
    assert wilson(hits / count, count) == pytest.approx(binomtest(hits, count).proportion_ci(method="wilson"), abs=1e-6)


@pytest.mark.parametrize("count", [8, 60])
def test_the_bounds_of_a_mean_hold_it_about_19_times_in_20(count):
    def holds(errors):
        low, high = resampled(lambda weights: errors @ weights / count, errors.mean(), count, 10**7, np.inf)
        return low <= 5 <= high

    assert 0.9 <= np.mean([holds(each) for each in np.random.default_rng(0).normal(5, 1, (300, count))]) <= 0.98


def test_a_perfect_score_on_a_few_images_is_not_certain():
    low, high = resampled(lambda _: 1.0, 1.0, 10, 10)
    assert low < 0.8 and high == 1


@pytest.mark.parametrize("seed", range(3))
def test_a_resampled_map_is_scikit_learns_with_weights(seed):
    rng = np.random.default_rng(seed)
    truth, scores, weights = rng.random((40, 3)) < 0.4, rng.random((40, 3)).round(1), rng.integers(0, 3, 40)
    expected = average_precision_score(truth, scores, sample_weight=weights)
    assert resampled_map(truth, scores)(weights) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_a_resampled_ap_is_that_of_pycocotools_on_repeated_images(seed):
    rng, images = np.random.default_rng(seed), []
    for count in rng.integers(0, 4, 12):
        boxes = (rng.uniform(0, 60, (count, 1, 2)) + np.array([[0], [30]])).reshape(-1, 4).astype(np.float32)
        labels, crowd = rng.integers(0, 2, count), rng.random(count) < 0.2
        truth = Annotation(boxes, labels, crowd, np.zeros(count, bool), np.ones(count), (100, 100), None, None)
        guesses = np.vstack([boxes + rng.normal(0, 3, boxes.shape), [[1, 1, 20, 20]]])
        images.append((truth, guesses, np.append(labels, rng.integers(3)), rng.random(count + 1)))

    def scored(indices):
        truths, *columns = zip(*(images[at] for at in indices), strict=True)
        found = dict(zip(("boxes", "box_labels", "confidences"), map(np.concatenate, columns), strict=True))
        found["image_indices"] = np.repeat(range(len(truths)), list(map(len, columns[0])))
        return average_precision(truths, found, "abc")["ap"], found

    (whole, found), weights = scored(range(12)), rng.integers(0, 3, 12)
    assert whole > 0.1 and resampled_ap(found)(np.ones(12, int)) == pytest.approx(whole)
    assert resampled_ap(found)(weights) == pytest.approx(scored(np.repeat(range(12), weights))[0])
