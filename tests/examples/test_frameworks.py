"""The loader and the graft under other libraries' loops."""

import runpy
import sys

import pytest
import torch
from manual_support import ROOT
from training_support import draw_photos, tiny

from visgraft.loading.loader import Loader


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["lightning_loop", "transformers_trainer"])
def test_it_learns_from_a_new_epoch_each_time(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.save(tiny(10).state_dict(), "weights.pth")
    epochs, epoch = [], Loader.epoch

    def noting(loader, number, start=0):
        epochs.extend([number] * (len(loader.dataset) > 50))
        return epoch(loader, number, start)

    monkeypatch.setattr(Loader, "epoch", noting)
    options = ["--model", "training_support:tiny", "--weights", "weights.pth", "--size", "16", "--epochs", "25"]
    monkeypatch.setattr(sys, "argv", [name, str(draw_photos(tmp_path / "photos", 40)), *options])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split("accuracy ")[-1]) > 0.9
    assert epochs == list(range(25))
