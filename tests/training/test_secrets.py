"""No file or message holds the login, query or fragment of a URL, and a run continues all the same."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from pin_support import command_line
from safetensors.torch import save
from server_support import Answer, serving
from training_support import assert_same_run, settings, tiny, train, train_until

import visgraft
from visgraft.cli.app import main

FROM_WEIGHTS = ("model.pretrained=true", "checkpoint.every_steps=1")


@pytest.fixture
def signed(tmp_path, monkeypatch):
    monkeypatch.setenv("VISGRAFT_CACHE", str(tmp_path / "cache"))
    with serving(monkeypatch) as server:
        server.routes["/w.safetensors"] = [Answer(save(tiny().state_dict()))]
        server.routes["/other.safetensors"] = [Answer(save(tiny().state_dict()))]
        host = server.url.removeprefix("http://")
        yield lambda number, name="w": f"http://me:HUSH@{host}/{name}.safetensors?sig=HUSH*{number}#HUSH"


def leaks(folder):
    paths = Path(folder).rglob("*")
    return [path for path in paths if "HUSH" in path.name or (path.is_file() and b"HUSH" in path.read_bytes())]


def test_a_run_from_a_signed_link_holds_no_secret_and_continues_with_a_new_one(signed, photos, tmp_path, caplog, capfd):
    run = tmp_path / "run"
    train(photos, tmp_path / "whole", *FROM_WEIGHTS, weights=signed(1))
    train_until(2, photos, run, *FROM_WEIGHTS, weights=signed(1))
    train_until(4, photos, run, *FROM_WEIGHTS, weights=signed(1))
    with pytest.raises(visgraft.VisgraftError, match="weights have changed"):
        train(photos, run, *FROM_WEIGHTS, weights=signed(1, "other"))
    words = [word for each in settings(*FROM_WEIGHTS) for word in ("--set", each)]
    command_line("train", photos, "--out", run, f"--weights={signed(2)}", *words)
    assert "Continuing from step 4" in caplog.text
    assert_same_run(run, tmp_path / "whole")
    command_line("weights", "show", signed(3))
    command_line(
        "weights", "convert", signed(3), "--into", "training_support:tiny", "--out", tmp_path / "m.safetensors"
    )
    assert leaks(tmp_path) == [] and "HUSH" not in caplog.text + "".join(capfd.readouterr())
    with pytest.raises(visgraft.WeightsError, match="Give the whole URL again"):
        visgraft.train(config=run / "config.yaml", out=tmp_path / "again")
    visgraft.train(config=run / "config.yaml", out=tmp_path / "again", weights=signed(4))
    assert_same_run(run, tmp_path / "again")


def test_a_run_continues_from_its_config_although_that_lacks_the_secrets(signed, photos, tmp_path):
    train(photos, tmp_path / "whole", *FROM_WEIGHTS, weights=signed(1))
    train_until(2, photos, tmp_path / "run", *FROM_WEIGHTS, weights=signed(1))
    visgraft.train(config=tmp_path / "run/config.yaml", out=tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_images_that_a_table_names_by_signed_links_leave_no_secret(photos, tmp_path, caplog, capfd):
    shutil.copytree(photos / "train", tmp_path / "d")
    names = [*(path.relative_to(tmp_path) for path in sorted(tmp_path.glob("d/*/*"))), Path("d/red/gone.png")]
    rows = [f"https://me:HUSH@host.invalid/{name}?sig=HUSH,{name.parent.name}\n" for name in names]
    (tmp_path / "labels.csv").write_text("image,label\n" + "".join(rows))
    train(tmp_path / "labels.csv", tmp_path / "run", "data.on_error=skip")
    assert json.loads((tmp_path / "run/summary.json").read_text())["skipped"] == 1
    with pytest.raises(AssertionError):
        command_line("data", "check", tmp_path / "labels.csv", "--json")
    shown = caplog.text + "".join(capfd.readouterr())
    assert leaks(tmp_path / "run") == [] and '"damaged": [\n' in shown and "HUSH" not in shown


def test_a_url_among_a_models_options_is_hidden_too(photos, tmp_path):
    option = "model.options={{plain: 'https://host.invalid/a?sig=HUSH{}'}}".format
    train_until(2, photos, tmp_path, option(1), "checkpoint.every_steps=1")
    train(photos, tmp_path, option(2))
    assert leaks(tmp_path) == []
    with pytest.raises(visgraft.VisgraftError, match=r"options was .*/a\?\*\*\*.* and is now .*/b\?\*\*\*"):
        train(photos, tmp_path, option(2).replace("/a?", "/b?"))


@pytest.mark.parametrize("from_config", [False, True])
def test_a_run_that_stored_the_whole_url_continues_and_drops_it(signed, photos, tmp_path, from_config):
    run = tmp_path / "run"
    train_until(2, photos, run, *FROM_WEIGHTS, weights=signed(1))
    shutil.copytree(run, tmp_path / "new")
    record = json.loads((run / "run.json").read_text())
    record["settings"]["model"]["weights"] = signed(1)
    (run / "run.json").write_text(json.dumps(record))
    if from_config:
        visgraft.train(config=run / "config.yaml", out=run)
    else:
        train(photos, run, *FROM_WEIGHTS, weights=signed(2))
    train(photos, tmp_path / "new", *FROM_WEIGHTS, weights=signed(1))
    assert_same_run(run, tmp_path / "new")
    assert leaks(tmp_path) == []


@pytest.mark.parametrize(
    "words",
    [
        "train URL",
        "train DATA URL",
        "train DATA --val URL",
        "train DATA --model URL",
        "train DATA --config URL",
        "train DATA --epochs URL",
        pytest.param("data check URL" + "n" * 300, id="a name too long for a file"),
        "train DATA --set URL",
        "train DATA --set model.weight=URL",
        "predict URL DATA",
        "data check URL",
        "URL",
    ],
)
def test_a_url_in_the_wrong_place_is_not_shown(photos, tmp_path, monkeypatch, capfd, words):
    url = "https://me:HUSH@host.invalid/a.zip?sig=HUSH&more=HUSH"
    monkeypatch.chdir(tmp_path)
    typed = [word.replace("URL", url).replace("DATA", str(photos)) for word in words.split()]
    monkeypatch.setattr(sys, "argv", ["visgraft", *typed])
    with pytest.raises(SystemExit) as ended:
        main()
    shown = "".join(capfd.readouterr())
    assert ended.value.code == 2 and "HUSH" not in shown, shown
