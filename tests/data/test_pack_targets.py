"""Packs of tags and of values."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from image_sets import make_files, noise
from typer.testing import CliRunner

from visgraft import Sample, open_dataset
from visgraft.cli.data import app
from visgraft.core.errors import DataError
from visgraft.data import pack_dataset, write_tsv
from visgraft.data.open import open_splits
from visgraft.data.screening import fingerprint

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("task", ["multilabel", "regress"])
def test_a_pack_is_the_same_dataset_with_the_same_held_out_part(tmp_path, task):
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 2, (20, 3)) * [1, 1, 0] if task == "multilabel" else rng.normal(size=(20, 3)) ** 21
    lines = [",".join([f"{number}.png", *map(repr, row)]) for number, row in enumerate(rows.tolist())]
    make_files(tmp_path, *(f"{number}.png" for number in range(20)))
    (table := tmp_path / "t.csv").write_text("\n".join(["path,z,1,é b", *lines]), encoding="utf-8")
    result = CliRunner().invoke(app, ["pack", str(table), f"--out={tmp_path}/pack", f"--task={task}", "--shards=3"])
    assert result.exit_code == 0 and "visgraft_format: 2" in (tmp_path / "pack/data.yaml").read_text()
    for source, packed in zip(open_splits(table, task=task), open_splits(tmp_path / "pack"), strict=True):
        assert (packed.task, packed.truth.rows().tobytes()) == (task, source.truth.rows().tobytes())
        assert fingerprint(packed) == fingerprint(source)


def test_a_pack_remembers_that_single_tags_are_tags_and_keeps_captions(tmp_path):
    samples = [Sample("a", noise(0), tags=["x"], text="one"), Sample("b", noise(1), tags=[], text="none")]
    pack_dataset(samples, tmp_path)
    assert [(each.tags, each.text) for each in open_dataset(tmp_path)] == [([0], "one"), ([], "none")]
    with pytest.raises(DataError, match=r"has tags.*cannot be classify"):
        open_dataset(tmp_path, task="classify")


def test_format_2_still_opens(tmp_path):
    tags, values = (
        open_dataset(shutil.copytree(FIXTURES / "packed_v2" / name, tmp_path / name)) for name in ("tags", "values")
    )
    assert (tags.classes, [each.tags for each in tags]) == (["cat", "dog", "owl"], [[0, 1], [], [1]])
    assert (values.classes, [each.values for each in values]) == (
        ["price", "area"],
        [[869500, 0.1 + 0.2], [-1e-300, 2]],
    )


def test_todays_kinds_are_still_packed_as_version_1(tmp_path):
    for name in ("coco", "mdetr"):
        pack_dataset(FIXTURES / f"data_v1/{name}.json", tmp_path / name)
        for stored in (FIXTURES / f"data_v1/packed_{name}").glob("data*"):
            assert (tmp_path / name / stored.name).read_bytes() == stored.read_bytes()


@pytest.fixture
def foreign(tmp_path):
    def foreign(*labels):
        write_tsv([(number, "/9j/" * 10) for number in range(len(labels))], tmp_path / "a.tsv")
        write_tsv(enumerate(labels), tmp_path / "a.label.tsv")
        return tmp_path / "a.tsv"

    return foreign


def test_the_several_classes_of_another_tools_tsv_are_tags_when_asked(foreign):
    path = foreign('["b", "a"]', "[]", "b")
    assert open_dataset(path, task="multilabel").truth.rows().tolist() == [[1, 1], [0, 0], [0, 1]]
    with pytest.raises(DataError, match=r"row 1 has 2 classes.*--task multilabel"):
        open_dataset(path)


@pytest.mark.parametrize("cell", ["[]", "cat", '{"values": [NaN]}', '{"values": [1, 2]}', '{"values": ["1"]}'])
def test_a_bad_row_of_values_is_named(foreign, cell):
    with pytest.raises(DataError, match=r'a\.label\.tsv, row 2: the "values" are'):
        open_dataset(foreign('{"values": [1.5]}', cell))
