"""The kinds of target, through the views, the held-out split, the loader and the checks."""

import json
import pickle
import shutil
import tracemalloc
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from image_sets import make_classes, make_files, noise
from typer.testing import CliRunner

from visgraft import Loader, Sample, collate, open_dataset
from visgraft import augment as A
from visgraft.cli.data import app
from visgraft.core.errors import DataError
from visgraft.data.open import open_splits
from visgraft.data.screening import fingerprint
from visgraft.data.targets.annotation import Annotation, AnnotationTable
from visgraft.data.targets.boxes import Boxes
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.tags import Tags
from visgraft.data.targets.values import Values
from visgraft.data.views import Joined, Relabelled, Subset


def tags_from(rows):
    return Tags(rows.sum(axis=1), rows.nonzero()[1], [f"tag {number:03}" for number in range(rows.shape[1])])


def keys(count):
    return [f"photos/{number}.jpg" for number in range(count)]


def random_tags(seed, count, width):
    return np.random.default_rng(seed).random((count, width)) < 0.5 / np.arange(1, width + 1)


@pytest.mark.parametrize("seed", range(5))
def test_sparse_tags_behave_as_the_dense_rows_do(seed):
    rows, order = random_tags(seed, 40, 12), np.random.default_rng(seed).permutation(40)[:25]
    tags = tags_from(rows)
    np.testing.assert_array_equal(tags.rows(order), rows[order])
    np.testing.assert_array_equal(tags.select(order).join([tags]).rows(), np.vstack([rows[order], rows]))
    np.testing.assert_array_equal(tags.renamed(tags.names[::-1]).rows(), rows[:, ::-1])
    assert tags.counts() == {name: count for name, count in zip(tags.names, rows.sum(axis=0), strict=True) if count}
    firsts = {column.argmax() for column in rows[order].T if column.any()}
    assert set(np.flatnonzero(tags.covering(order))) == firsts
    for row, stratum in zip(rows, tags.strata(), strict=True):
        assert rows.sum(axis=0)[stratum] == rows.sum(axis=0)[row].min() if row.any() else stratum == -1


def test_thousands_of_tags_cost_only_those_that_occur():
    tracemalloc.start()
    tags = Tags(np.full(5000, 2), np.arange(10_000), [str(number) for number in range(10_000)])
    tags.held_out(keys(5000), 0.2), tags.strata(), tags.covering(np.arange(5000)), tags.digest(), tags.rows([0, 1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000 * 10_000 // 5


def test_the_first_of_each_class_covers_it_and_values_need_no_cover():
    assert ClassLabels([0, 1, 1, 0], "ab").covering([2, 1, 3, 0]).tolist() == [True, False, True, False]
    assert Values([1, 2], ["y"]).covering([1, 0]).tolist() == [False, False]


@pytest.mark.parametrize("seed", range(8))
def test_the_held_out_part_has_its_share_of_each_tag_and_rare_ones_on_both_sides(seed):
    rows = random_tags(seed, 400, 100)
    held = tags_from(rows).held_out(keys(400), 0.2)
    totals, in_val = rows.sum(axis=0), rows[held].sum(axis=0)
    assert (totals == 1).any() and (totals == 2).any() and 0.17 < held.mean() < 0.27
    assert (in_val < totals)[totals > 0].all()
    for tag in np.flatnonzero((in_val == 0) & (totals > 1)):
        # Each of its images must be the last one that training has of another tag.
        assert (rows[rows[:, tag]] & (totals - in_val == 1)).any(axis=1).all()
    assert (abs(in_val / totals.clip(1) - 0.2) < 0.07)[totals >= 50].all()


def test_a_target_that_varies_still_does_so_in_training():
    for odd in range(20):
        values = np.column_stack([np.arange(20), np.arange(20) == odd])
        held = Values(values, ["x", "y"]).held_out(keys(20), 0.5)
        assert not held[odd] and held.sum() >= 9


@pytest.mark.parametrize(("width", "is_told"), [(2, False), (20, True)])
def test_holding_out_more_than_was_asked_for_is_told(caplog, width, is_told):
    pairs = [(np.zeros((4, 4, 3), np.uint8), np.arange(width) == number % width) for number in range(40)]
    open_splits(pairs, task="multilabel", val_fraction=0.1)
    assert ("that is 50%, where data.val_fraction is 0.1" in caplog.text) == is_told == ("val_fraction" in caplog.text)


def test_the_held_out_part_spreads_values_evenly():
    values = np.random.default_rng(0).lognormal(size=(500, 2))
    held = Values(values[:, 0], ["y"]).held_out(keys(500), 0.2)
    assert (held[values[:, 0].argsort()].reshape(100, 5).sum(axis=1) == 1).all()
    held = Values(values, ["x", "y"]).held_out(keys(500), 0.2)
    quadrants = (values > np.median(values, axis=0)) @ [1, 2]
    assert held.sum() == 100 and all(abs(held[quadrants == each].mean() - 0.2) < 0.03 for each in range(4))


@pytest.mark.parametrize("make", [tags_from, lambda rows: Values(rows.cumsum(axis=1)[:, -2:], ["x", "y"])])
def test_the_held_out_part_ignores_order_and_keeps_repeats_together(make):
    truth, names = make(random_tags(0, 120, 9)), np.array(keys(60) * 2)
    held, order = truth.held_out(names, 0.3), np.random.default_rng(1).permutation(120)
    assert held.any() and (held[:60] == held[60:]).all()
    assert (truth.select(order).renamed(truth.names[::-1]).held_out(names[order], 0.3) == held[order]).all()
    assert not truth.select(np.arange(2)).held_out(["same", "same"], 0.3).any()


def tagged():
    return open_dataset([(noise(number), tags) for number, tags in enumerate([["a", "b"], [], ["b"], ["a"]])])


def valued():
    return open_dataset([(noise(number), [number + 0.1, -1e6 * number]) for number in range(4)])


@pytest.mark.parametrize(("make", "task"), [(tagged, "multilabel"), (valued, "regress")])
def test_views_and_batches_carry_the_rows(make, task):
    whole = make()
    view = Relabelled(Joined([Subset(whole, [3, 0]), whole], "both"), whole.classes[::-1])
    view, expected = pickle.loads(pickle.dumps(view)), whole.truth.rows([3, 0, 0, 1, 2, 3])[:, ::-1]
    assert (view.task, view.labels, view[0].label) == (task, None, None)
    assert view[0].values == expected[0].tolist() if task == "regress" else view[0].tags == [1]
    for pad in (False, True):
        batch = next(Loader(view, A.Pipeline([A.Resize((4, 4))]), shuffle=False, pad=pad).epoch(0))
        assert batch.labels.dtype == torch.float32 and batch.labels.tolist() == expected.astype(np.float32).tolist()


@pytest.mark.parametrize("mix", [A.MixUp(), A.CutMix()], ids=type)
def test_mixing_gives_rows_the_share_that_it_gives_the_pixels(mix):
    dataset = open_dataset([(np.full((16, 16, 3), shade, np.uint8), shade * 1000.5) for shade in (0, 90, 255, 30)])
    plain, mixed = (next(Loader(dataset, A.Pipeline(ops), shuffle=False).epoch(0)) for ops in ([], [mix]))
    shades = mixed.images.float().mean(dim=(1, 2, 3)) / plain.images.max() * 255
    assert not torch.equal(mixed.labels, plain.labels)
    torch.testing.assert_close(mixed.labels[:, 0] / 1000.5, shades, atol=0.6, rtol=0)


def test_collate_keeps_tags_and_values():
    assert [target["tags"].tolist() for target in collate(list(tagged())).targets] == [[0, 1], [], [1], [0]]
    assert collate(list(valued())).labels[1].tolist() == pytest.approx([1.1, -1e6])


def test_the_fingerprint_follows_every_tag_and_the_last_bit_of_a_value():
    targets = [([0, 1], [1], [2]), ([0], [1], [1, 2]), (0.5, 1.0, 2.0), (0.5, 1.0, np.nextafter(2, 3))]
    assert len({fingerprint(open_dataset([(noise(0), target) for target in each])) for each in targets}) == 4


def test_a_new_field_of_an_annotation_leaves_its_digest_alone(monkeypatch):
    @dataclass(frozen=True, eq=False)
    class Wider(Annotation):
        angles: tuple = (90,)

    table = AnnotationTable()
    table.add_image("here", 9, 9), table.add_box("here", "cat", [1, 1, 4, 4])
    boxes = Boxes.from_table(table, ["cat"], "here")
    before = boxes.image_digest(0)
    monkeypatch.setattr("visgraft.data.targets.annotation.Annotation", Wider)
    assert boxes.annotation(0).angles and boxes.image_digest(0) == before


def test_boxes_keep_their_images_through_every_view():
    def boxed(*labels):
        return open_dataset([Sample("k", noise(0), boxes=[[0, 0, 2, n + 1]], box_labels=[n]) for n in labels])

    view = Relabelled(Subset(Joined([Subset(boxed(0, 1, 2), [2, 1]), boxed(2, 0)], "both"), [3, 1, 2]), ["2", "1", "0"])
    assert [(each.boxes[0, 3], each.box_labels[0]) for each in map(view.annotation, range(3))] == [
        (1, 2),
        (2, 1),
        (3, 0),
    ]
    assert view.task == "detect" and [sample.box_labels[0] for sample in view] == [2, 1, 0]


def test_an_image_in_several_class_folders_has_their_tags(tmp_path):
    make_files(tmp_path, "cat/1.png", "cat/2.png", "dog/2.png")
    shutil.copy(tmp_path / "cat/1.png", tmp_path / "dog/1.png")
    dataset = open_dataset(tmp_path, task="multilabel")
    assert [(each.key, each.tags) for each in dataset] == [
        ("cat/1.png", [0, 1]),
        ("cat/2.png", [0]),
        ("dog/2.png", [1]),
    ]


def test_a_task_that_the_data_cannot_give_is_refused(tmp_path):
    for data, task, cause in [(make_classes(tmp_path), "regress", "one class an image"), (tagged(), "detect", "tags")]:
        with pytest.raises(DataError, match=f"has {cause}, so its task is .* cannot be {task}"):
            open_dataset(data, task=task)


class Named(list):
    classes = ("cat", "dog", "owl")


@pytest.mark.parametrize(
    "targets",
    [
        [[1, 0, 1], [0, 0, 0], [0, 1, 0]],
        torch.tensor([[1.0, 0, 1], [0, 0, 0], [0, 1, 0]]),
        np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0]], bool),
        [[2, 0], [], [1]],
        [torch.tensor([0, 2]), torch.tensor([]), torch.tensor([1])],
        [{0, 2}, set(), {np.int64(1)}],
        [("owl", "cat"), (), ["dog"]],
    ],
)
def test_each_usual_form_of_a_users_tags_gives_the_same_ones(targets):
    for items in ([(noise(0), each) for each in targets], [Sample("k", noise(0), tags=each) for each in targets]):
        dataset = open_dataset(Named(items))
        assert (dataset.classes, [each.tags for each in dataset]) == (["cat", "dog", "owl"], [[0, 2], [], [1]])


@pytest.mark.parametrize(
    ("targets", "task", "expected"),
    [
        ([0.5, 2], None, [[0.5], [2]]),
        (torch.tensor([[0.5], [1]]), None, [[0.5], [1]]),
        (np.array([[0.0, 1.0], [3.0, 4.0]]), None, [[0, 1], [3, 4]]),
        ([869500, 71000], "regress", [[869500], [71000]]),
        ([[0, 1], [1, 1]], "regress", [[0, 1], [1, 1]]),
    ],
)
def test_each_usual_form_of_a_users_values_is_read(targets, task, expected):
    pairs = open_dataset([(noise(0), each) for each in targets], task=task)
    samples = open_dataset([Sample("k", noise(0), values=each) for each in targets])
    assert [each.values for each in pairs] == [each.values for each in samples] == expected
    assert pairs.classes == (["value"] if len(expected[0]) == 1 else ["value 0", "value 1"])


def test_a_users_vectors_can_be_classes_and_a_samples_tags_are_numbers():
    one_hot = [(noise(0), [0, 1]), (noise(1), [1, 0])]
    assert open_dataset(one_hot).labels.tolist() == [1, 0]
    assert open_dataset(one_hot, task="multilabel")[0].tags == [1]
    both = Sample("k", noise(0), label=1, tags=[0, 1])
    assert open_dataset([both], task="multilabel")[0].tags == [0, 1]
    with pytest.raises(DataError, match=r"have label and tags. Choose with task="):
        open_dataset([both])
    with pytest.raises(DataError, match=r"items 0 and 1 .* only one has tags"):
        open_dataset([replace(both, label=None), Sample("j", noise(0))])


@pytest.mark.parametrize(
    ("targets", "task", "message"),
    [
        ([869500, 71000], None, "whole numbers, such as 869500. Pass task='regress'"),
        ([[3, 4], [5, 6]], None, "task='regress'.*task='multilabel'"),
        ([0.5, float("nan")], None, "item 1 .*'value' is nan"),
        ([[0.5, 1], [2, float("inf")]], None, "item 1 .*'value 1' is inf"),
        ([0.5, None], None, "item 1 .* is missing"),
        ([[0.5, 1], [2.5]], None, "item 1 .* has 1 values"),
        ([[0, 0, 1], [1, 1]], None, "item 1 .* others have 3 zeros and ones"),
        ([[0, 0, 1], [1, 0.5, 0]], "multilabel", "item 1 .* others have 3 zeros and ones"),
        ([[0, 0, 1], [1, 1, 0]], "classify", "item 1 .* has 2 classes"),
        ([0.5, 1], "classify", "item 0 .* the label 0.5"),
        (["cat", "dog"], "regress", "item 0 .* is 'cat'"),
        ([[0, 2], [-1]], None, "item 1 .* the label -1"),
    ],
)
def test_a_users_unclear_or_wrong_targets_are_refused(targets, task, message):
    with pytest.raises(DataError, match=message):
        open_dataset([(noise(0), each) for each in targets], task=task)


def test_the_check_shows_tags_and_values(tmp_path):
    make_files(tmp_path, "1.png", "2.png"), shutil.copy(tmp_path / "1.png", tmp_path / "3.png")
    (table := tmp_path / "t.csv").write_text("path,a,b,price,area\n1.png,1,1,300,7\n2.png,0,0,100,7\n3.png,1,0,800,7\n")

    def check(*options):
        return CliRunner().invoke(app, ["check", str(table), *options])

    report = json.loads(check("--task", "multilabel", "--json").stdout)
    counts = report["splits"]["all"]
    assert (report["task"], counts["classes"], counts["images_without_tags"]) == ("multilabel", {"a": 2, "b": 1}, 1)
    assert [copy["label"] for copy in report["duplicates"][0]["copies"]] == ["a; b", "a"]
    result = check("--task", "regress", "--label-column", "price", "--label-column", "area")
    assert ["price,", "median", "300"] in [line.split() for line in result.stdout.splitlines()]
    assert "1 with conflicting labels" in result.stdout and "'area' is constant" in str(result.exception)
