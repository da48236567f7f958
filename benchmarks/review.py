"""How far a default run's confidence, review queue and novelty can be trusted.

python benchmarks/review.py FOLDER_WITH_TRAIN_AND_VAL [--run FINISHED_RUN] [--strangers FOLDER]

With --strangers it also trains once without each class, and asks novelty to tell that class from the others.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
from measure import describe_machine
from sklearn.metrics import roc_auc_score

import visgraft
from visgraft.core.console import muted
from visgraft.tasks.intervals import wilson
from visgraft.tasks.review import risks_of, threshold_for

MAX_ERROR = 0.03
HALVINGS = 200


def folders_of(results):
    return np.array([Path(each.path).parent.name for each in results])


def show_the_queue(predictor, val):
    results = predictor.predict(val, max_error=MAX_ERROR)
    is_right = folders_of(results) == [each.label for each in results]
    confidences = np.array([each.confidence for each in results])
    kept = is_right[[not each.review for each in results]]
    low, high = wilson(1 - kept.mean(), len(kept))
    print(f"accuracy {is_right.mean():.3f}, mean confidence {confidences.mean():.3f}")
    print(f"{len(kept)} of {len(results)} taken, error {1 - kept.mean():.3f} ({low:.3f} to {high:.3f})")
    # Those images chose the threshold, so here one half of them chooses it and the other tests it.
    rng, tested = np.random.default_rng(0), []
    for _ in range(HALVINGS):
        choosing, testing = np.array_split(rng.permutation(len(results)), 2)
        threshold = threshold_for(risks_of(confidences[choosing], is_right[choosing]), MAX_ERROR)
        tested.append(is_right[testing][confidences[testing] >= (2 if threshold is None else threshold)])
    kept = np.concatenate(tested)
    print(f"on the other half: {len(kept) / len(testing) / HALVINGS:.0%} taken, error {1 - kept.mean():.3f}")
    return results


def auroc(usual, strange):
    return roc_auc_score([0] * len(usual) + [1] * len(strange), [each.novelty for each in (*usual, *strange)])


def show_novelty(title, usual, strange):
    flagged = [np.mean([each.review == "unfamiliar" for each in results]) for results in (strange, usual)]
    print(f"{title}: AUROC {auroc(usual, strange):.3f}; unfamiliar: {flagged[0]:.0%}, and {flagged[1]:.0%} of the rest")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--run", type=Path, help="use this run of the data instead of training one")
    parser.add_argument("--strangers", type=Path, help="images of other things")
    arguments = parser.parse_args()
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch, muted():
        predictor = visgraft.load(arguments.run or visgraft.train(arguments.data, out=f"{scratch}/all", seed=0).folder)
        print(f"ECE {predictor.evaluate(arguments.data)['ece']:.3f}")
        usual = show_the_queue(predictor, arguments.data / "val")
        if not arguments.strangers:
            return
        show_novelty("strangers", usual, predictor.predict(arguments.strangers, review=True))
        for name in predictor.spec.classes:
            rest = shutil.copytree(arguments.data, f"{scratch}/data-{name}", ignore=shutil.ignore_patterns(name))
            without = visgraft.load(visgraft.train(rest, out=f"{scratch}/run-{name}", seed=0).folder)
            results = without.predict(arguments.data / "val", review=True)
            is_new = folders_of(results) == name
            show_novelty(
                f"without {name}", *([results[at] for at in np.flatnonzero(each)] for each in (~is_new, is_new))
            )


if __name__ == "__main__":
    main()
