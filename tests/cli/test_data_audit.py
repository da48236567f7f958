"""`data audit`, with a model whose features keep the colours."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from archive_support import write_tar
from detection_support import draw_scenes
from PIL import Image
from safetensors.torch import save_file
from shard_support import class_label, write_parquet
from table_support import draw_tagged, draw_valued, pretrained, read_table, write_table
from training_support import draw_photos

from visgraft.core.pixel_rules import DEFAULT_RULES
from visgraft.inference.images import GivenImages
from visgraft.tasks.linear_head import FittedHead
from visgraft.tasks.near_copies import near_copy_groups
from visgraft.tasks.table import TASKS
from visgraft.training import audit as auditing

MODEL = ("--model", "training_support:tiny", "--weights", "w.safetensors", "--image-size", 16, "--device", "cpu")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(pretrained()["weights"], "w.safetensors")


@pytest.fixture
def audit(visgraft):
    def rows(data, *words):
        status, _, errors = visgraft("data", "audit", data, "--out", "a.csv", *MODEL, *words)
        assert status == 0, errors
        found = read_table(Path("a.csv"))
        scores = [float(row["score"]) for row in found]
        assert list(found[0]) == ["path", "label", "suggested", "score"] and scores == sorted(scores, reverse=True)
        return found

    return rows


def paths(rows):
    return sorted(row["path"] for row in rows)


def as_predict_calls(*given):
    return sorted(GivenImages(given, DEFAULT_RULES).key_list())


def test_wrong_classes_of_every_split_come_first(audit):
    for seed, split in enumerate(("train", "val", "test")):
        draw_photos(Path("d", split), 5, seed)
    Path("d/train/red/0.png").rename("d/train/blue/<b>.png")
    Path("d/test/green/1.jpg").rename("d/test/red/x.jpg")
    rows = audit("./d/")
    assert {(row["path"], row["label"], row["suggested"]) for row in rows[:2]} == {
        ("d/train/blue/<b>.png", "blue", "red"), ("d/test/red/x.jpg", "red", "green"),
    }  # fmt: skip
    assert all(row["label"] == row["suggested"] for row in rows[2:]) and paths(rows) == as_predict_calls("./d/")
    page = Path("a.html").read_text()
    assert page.count("<img") == 45 and "d/train/blue/&lt;b&gt;.png" in page and "<b>" not in page
    assert audit("./d/") == rows


@pytest.mark.parametrize(("copies", "noise"), [(5, 2), (70, 0)])
def test_copies_do_not_vouch_for_each_other(audit, copies, noise):
    draw_photos(Path("d"), 12)
    pixels, rng = np.asarray(Image.open("d/red/0.png")), np.random.default_rng(0)
    Path("d/red/0.png").unlink()
    for number in range(copies):
        Image.fromarray(rng.normal(pixels, noise).clip(0, 255).astype(np.uint8)).save(f"d/blue/copy{number}.png")
    rows = audit("d")
    assert len(rows) == 35 + copies
    assert all("copy" in row["path"] and row["suggested"] == "red" for row in rows[:copies])


def test_two_pairs_of_altered_copies_are_left_out_together():
    features = torch.randn(60, 400, generator=torch.Generator().manual_seed(0))
    features[:4] += 1.5 * features[59] + 1.5 * features[[57, 57, 58, 58]]
    features, labels = features[:57], np.zeros(57, np.int64)
    assert near_copy_groups(features, labels)[2] != 0
    assert near_copy_groups(features, labels, wide=True)[:4].tolist() == [0] * 4


def test_a_wrong_and_a_missing_tag_come_first(audit):
    rows = read_table(table := draw_tagged(Path("d"), wrong=0))
    lost = next(row for row in rows if (row["blue"], row["green"], row["red"]) == ("1", "0", "1"))
    false = next(row for row in rows if (row["blue"], row["green"], row["red"]) == ("0", "0", "0"))
    lost["red"], false["green"] = 0, 1
    found = audit(write_table(table, rows[0], [row.values() for row in rows]))
    assert {(row["path"], row["label"], row["suggested"]) for row in found[:2]} == {
        (f"d/{lost['image']}", "blue", "blue;red"), (f"d/{false['image']}", "green", ""),
    }  # fmt: skip
    assert paths(found) == as_predict_calls("d")


def test_a_slipped_value_comes_first_whatever_its_units(audit):
    rows = read_table(table := draw_valued(Path("d")))
    price, share = float(rows[7]["price"]), float(rows[9]["share"])
    rows[7]["price"], rows[9]["share"] = price / 10, share + 0.001
    write_table(table, rows[0], [row.values() for row in rows])
    assert paths(audit(table)[:2]) == ["d/7.png", "d/9.png"]
    first = audit(table, "--label-column", "price")[0]
    assert (float(first["label"]), float(first["suggested"])) == (pytest.approx(price / 10), pytest.approx(price, 0.2))


def test_a_name_that_only_one_group_has_is_doubted_only_if_another_claims_it():
    def scores(task, odds, truth):
        head = FittedHead(torch.zeros(0), torch.zeros(0), torch.tensor(odds))
        return TASKS[task].auditor.doubts(head, np.array(truth), np.array([0, 1, 2, 2]), "abc").scores

    unclaimed, claimed = [0.0, 0, -20], [20.0, 0, -20]
    assert scores("classify", [unclaimed] * 4, [0, 0, 2, 2]) == pytest.approx([0.5] * 4)
    assert scores("classify", [claimed] * 4, [0, 0, 2, 2]) == pytest.approx([0, 0, 1, 1], abs=1e-6)
    assert scores("multilabel", [claimed] * 4, [[1.0, 0, 0]] * 2 + [[1, 0, 1]] * 2) == pytest.approx([0] * 4, abs=1e-6)


def test_paths_in_archives_shards_and_validation_data_are_those_of_predict(audit):
    draw_photos(Path("d"), 3)
    draw_photos(Path("v"), 2, seed=1)
    write_tar(Path("d.tar"), {str(path): path.read_bytes() for path in Path("d").glob("*/*")})
    write_parquet(Path("p/train-0.parquet"), range(12), {"label": class_label("a", "b")}, label=[0] * 6 + [1] * 6)
    assert paths(audit("d.tar")) == as_predict_calls("d.tar")
    assert paths(audit("p")) == as_predict_calls("p")
    assert paths(audit("d", "--val", "v")) == as_predict_calls("d", "v")


def test_a_large_set_is_audited_a_block_at_a_time(audit, monkeypatch):
    draw_photos(Path("d"), 60)
    Path("d/red/0.png").rename("d/blue/x.png")
    sizes, features = [], auditing.Judge.features
    monkeypatch.setattr(auditing, "blocks_of", partial(auditing.blocks_of, most=90))
    monkeypatch.setattr(auditing.Judge, "features", lambda self, part: sizes.append(len(part)) or features(self, part))
    rows = audit("d")
    assert len(sizes) == 2 and rows[0]["path"] == "d/blue/x.png" and paths(rows) == as_predict_calls("d")


@pytest.mark.parametrize("seed", range(6))
def test_blocks_are_bounded_and_leave_no_image_without_its_class(seed):
    rng = np.random.default_rng(seed)
    sizes = [rng.zipf(1.5, 300).clip(max=3000), np.full(150, 70), [9000, 2]][seed % 3]
    strata = rng.permutation(np.repeat(np.arange(len(sizes)) - 1, sizes))
    blocks = list(auditing.blocks_of(strata, seed, most=1000))
    assert np.array_equal(np.sort(np.concatenate(blocks)), np.arange(len(strata)))
    for block in blocks:
        kinds, counts = np.unique(strata[block], return_counts=True)
        assert len(block) < 1100 and (counts >= np.minimum(np.asarray(sizes)[kinds + 1], 20)).all()


def test_damaged_images_are_named_or_skipped(visgraft, audit):
    draw_photos(Path("d"), 2)
    Path("d/red/0.png").write_bytes(b"\x89PNG")
    status, _, errors = visgraft("data", "audit", "d", *MODEL)
    assert status == 2 and "d/red/0.png" in errors
    assert len(audit("d", "--skip-damaged")) == 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("scenes", "has boxes"),
        ("d/red", "without labels"),
        ("d --out a.txt", "ends in .csv"),
        ("d --out labels.csv", "labels.csv exists"),
        ("d --out notes.csv", "notes.html exists"),
    ],
)
def test_what_cannot_be_done_is_refused_before_the_model_is_built(visgraft, photos, words, message):
    shutil.copytree(photos / "val", "d")
    draw_scenes(Path("scenes"), 3)
    for name in ("labels.csv", "notes.html"):
        Path(name).write_text("mine")
    before = set(Path().iterdir())
    status, _, errors = visgraft("data", "audit", *words.split(), "--model", "no_such_model")
    assert status == 2 and message in errors and set(Path().iterdir()) == before
