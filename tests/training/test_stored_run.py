"""A run folder of format 1, stopped after four of its six steps."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from table_support import draw_valued, read_table, write_table
from training_support import lines_of, train, weights_of

import visgraft
from visgraft import VisgraftError

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run_v1"
SETTINGS = ["optim.name=sgd", "optim.ema=0.9", "model.options.plain=true", "final_model=last", "checkpoint.keep=1"]


def pairs():
    ramp = np.arange(20 * 24 * 3).reshape(20, 24, 3)
    return [((ramp * (index + 1) % 97 + 70 * (index % 3)).astype(np.uint8), index % 3) for index in range(27)]


def test_it_continues_to_the_weights_that_it_would_have_reached(tmp_path, caplog):
    folder = shutil.copytree(FIXTURE / "stopped", tmp_path / "run")
    train(pairs(), folder, *SETTINGS)
    assert "Continuing from step 4 of 6" in caplog.text
    assert lines_of(folder)[:4] == lines_of(FIXTURE / "stopped") and len(lines_of(folder)) == 6
    torch.testing.assert_close(weights_of(folder), weights_of(FIXTURE), atol=1e-5, rtol=0)


def test_its_config_repeats_it_though_its_labels_now_pass_for_values(tmp_path):
    table = draw_valued(tmp_path, count=24)
    rows = [(row["image"], f"{number % 2}.5") for number, row in enumerate(read_table(table))]
    write_table(table, ["image", "label"], rows)
    assert visgraft.open_dataset(table).task == "regress"
    result = visgraft.train(table, config=FIXTURE / "stopped/config.yaml", out=tmp_path / "run")
    assert visgraft.load(result.folder, trust_code=True).spec.task == "classify"


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    record = json.loads((FIXTURE / "stopped/run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(record | {"format_version": 3}))
    with pytest.raises(VisgraftError, match="Upgrade visgraft"):
        train(pairs(), tmp_path, *SETTINGS)
