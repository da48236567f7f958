"""`--model RUN`: known classes keep their rows by name, and new ones are added."""

import numpy as np
import pytest
import torch
from dense_support import brief, dense_job
from ladder_support import Job, draw, save_weights, steered, summary_of, train_in_pieces
from table_support import read_table, write_table
from training_support import assert_same_run, weights_of

import visgraft

PLAIN = ["device=cpu", "precision=fp32", "seed=1", "workers=0"]


def first_week(folder, task, pools=False):
    """A run that lacks the first class, tag or target, and the table with all of them."""
    table = draw(folder / "data", task, noise=0.1)
    rows = [row for row in read_table(table) if row.get("label") != "b"]
    columns = [name for name in rows[0] if name not in ("blue", "heat")]
    fewer = write_table(folder / "data" / "fewer.csv", columns, [[row[name] for name in columns] for row in rows])
    with steered(pools=pools):
        Job(fewer, save_weights(folder / "start.safetensors")).but("stages=[head]").train(folder / "first", task=task)
    return folder / "first", table


@pytest.mark.parametrize("pools", [False, True])
@pytest.mark.parametrize("task", ["classify", "multilabel", "regress"])
def test_known_rows_stay_and_the_new_one_is_fitted(task, pools, tmp_path):
    first, table = first_week(tmp_path, task, pools)
    result = visgraft.train(table, first, out=tmp_path / "second", epochs=0, task=task, overrides=PLAIN)
    earlier, later = visgraft.load(first), visgraft.load(result.folder)
    rows = [later.spec.classes.index(name) for name in earlier.spec.classes]
    assert len(later.spec.classes) == len(rows) + 1 and rows != list(range(len(rows)))
    for name in ("head.weight", "head.bias"):
        assert torch.equal(weights_of(result.folder)[name][rows], weights_of(first)[name])
    images = [tmp_path / "data" / f"{number}.png" for number in range(8)]
    if task == "classify":
        assert result.metrics["accuracy"] > 0.95
        return
    for old, new in zip(earlier.rows(images), later.rows(images), strict=True):
        assert all(new[name] == pytest.approx(old[name], abs=1e-3) for name in earlier.spec.classes)
    if task == "multilabel":
        assert np.array(later.spec.thresholds)[rows].tolist() == list(earlier.spec.thresholds)
    assert result.metrics["map" if task == "multilabel" else "r2"] > 0.8


def test_by_default_it_fine_tunes_and_continues_exactly(tmp_path):
    first, table = first_week(tmp_path, "classify")

    class Next:
        def train(out):
            return visgraft.train(table, first, out=out, overrides=[*PLAIN, "checkpoint.every_steps=8"])

    assert Next.train(tmp_path / "whole").metrics["accuracy"] > 0.95 and summary_of(tmp_path / "whole")["steps"]
    assert train_in_pieces(Next, tmp_path / "pieces") > 1
    assert_same_run(tmp_path / "whole", tmp_path / "pieces")


def test_a_class_that_the_new_data_lacks_is_said(tmp_path, caplog):
    first, table = first_week(tmp_path, "classify")
    rows = [row for row in read_table(table) if row["label"] != "g"]
    others = write_table(table.with_name("others.csv"), rows[0], [row.values() for row in rows])
    visgraft.train(others, first, out=tmp_path / "second", epochs=0, overrides=PLAIN)
    assert "the data has no g," in caplog.text and "takes 1 row from the earlier one by name, and adds b" in caplog.text


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_a_model_of_boxes_or_masks_goes_on_at_its_own_size(task, tmp_path):
    job = dense_job(tmp_path, task)
    with brief(100)[0]:
        first = job.but("stages=[head]").train(tmp_path / "first")
    second = visgraft.train(job.data, first.folder, out=tmp_path / "second", epochs=0, overrides=PLAIN)
    assert second.metrics == first.metrics and next(iter(first.metrics.values())) > 0
