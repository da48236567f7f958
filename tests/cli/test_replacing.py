"""No command replaces or deletes what is the user's."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from detection_support import publish
from PIL import Image
from training_support import tiny

from visgraft import VisgraftError, match_weights, open_dataset
from visgraft.data import pack_dataset, write_tsv
from visgraft.inference.output import predictions_file

PREDICT = "predict r d --trust-code --out "


@pytest.fixture(autouse=True)
def home(photos, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(photos / "val", "d")
    shutil.copytree(trained, "r")
    for name in ("labels.csv", "labels.tsv", "other.onnx"):
        Path(name).write_text("path,label,confidence\nd/red/0.png,red,1.0\n")
    write_tsv([["a", "aGk="]], "a.tsv")
    Path("a.jpg").write_bytes(Path("d/red/1.jpg").read_bytes())
    Path("photo.tsv").write_bytes(Path("d/red/1.jpg").read_bytes())


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "words",
    [
        PREDICT + "labels.csv",
        PREDICT + "r/run.json",
        "predict nowhere d --out labels.csv",
        "export nowhere --out other.onnx",
        "data preview d --out d/red/1.jpg",
        "data preview d --out a.jpg",
        "data concat a.tsv --out labels.csv",
        "data concat a.tsv --out labels.tsv",
        "data concat a.tsv a.tsv --out d/../a.tsv",
        "weights convert nowhere --into resnet18 --out r/model.safetensors",
    ],
)
def test_a_users_file_is_refused_before_the_work(visgraft, words):
    before = everything()
    status, output, error = visgraft(*words.split())
    assert (status, output) == (2, "") and error.startswith(f"error: {words.split()[-1]} exists")
    assert "--overwrite" in error and everything() == before


@pytest.mark.parametrize(
    "words",
    [
        PREDICT + "d/p.csv",
        PREDICT + "p.json",
        "data preview d --model test_resnet --image-size 16 --out p.png",
        "data concat a.tsv --out all.tsv",
    ],
)
def test_an_output_is_replaced_until_the_user_changes_it(visgraft, words):
    words = words.split()
    assert visgraft(*words)[0] == 0
    (out := Path(words[-1])).chmod(0o600)
    written = out.read_bytes()
    assert visgraft(*words)[0] == 0 and out.stat().st_mode & 0o777 == 0o600
    out.write_bytes(written + b"corrected")
    assert visgraft(*words)[0] == 2 and out.read_bytes() == written + b"corrected"
    assert visgraft(*words, "--overwrite")[0] == 0 and out.read_bytes() == written


def test_a_preview_that_became_an_image_of_the_data_is_an_input(visgraft):
    words = ["data", "preview", "d", "--model", "test_resnet", "--image-size", 16, "--out", "d/red/grid.png"]
    assert visgraft(*words)[0] == 0
    assert "is an input" in visgraft(*words)[2]


def test_drawing_checks_every_picture_before_it_writes_one(visgraft):
    publish(Path("detector"))
    shutil.copy("d/red/1.jpg", f"d/red/{'x' * 251}.jpg")
    words = ["predict", "detector", "d/red", "--draw"]
    assert visgraft(*words, "drawn")[0] == visgraft(*words, "drawn")[0] == visgraft(*words, "d/red")[0] == 0
    assert len(list(Path("drawn").iterdir())) == 3
    Image.new("RGB", (8, 8)).save("drawn/1.boxes.jpg")
    Path("drawn/0.boxes.jpg").unlink()
    before = everything()
    assert "your own work" in visgraft(*words, "drawn")[2]
    assert everything() == before
    assert visgraft(*words, "d/red")[0] == 0 and everything().keys() == before.keys()
    assert visgraft(*words, "d/red/out")[0] == visgraft(*words, "d/red/out")[0] == 0
    assert len(list(Path("d/red/out").iterdir())) == 6  # With the three in d/red, which is not this call's folder.


@pytest.mark.parametrize("source", ["p", "p/data.yaml", "p/data.tsv", "link", "elsewhere.yaml"])
def test_a_pack_is_not_packed_over_itself(visgraft, source):
    pack_dataset("d", "p")
    Path("link").symlink_to("p")
    Path("elsewhere.yaml").write_text("img: p/data.tsv\nlabel: p/data.label.tsv\n")
    before = everything()
    status, _, error = visgraft("data", "pack", source, "--out", "p", "--max-side", 8)
    assert status == 2 and "is an input" in error and everything() == before


def test_labels_corrected_in_a_pack_are_kept(visgraft):
    pack_dataset("d", "p")
    (labels := Path("p/data.label.tsv")).chmod(0o600)
    assert visgraft("data", "pack", "d", "--out", "p")[0] == 0 and labels.stat().st_mode & 0o777 == 0o600
    labels.write_text(labels.read_text().replace("red", "blue"))
    os.utime(labels, (0, labels.stat().st_mtime + 2))
    assert "data.label.tsv exists" in visgraft("data", "pack", "d", "--out", "p")[2] and "red" not in labels.read_text()
    assert visgraft("data", "pack", "d", "--out", "p", "--overwrite")[0] == 0 and "red" in labels.read_text()


@pytest.mark.parametrize("other", ["d/red/1.jpg", "r/model.safetensors", "labels.csv", "a.jpg", "a.txt", "photo.tsv"])
def test_remove_takes_only_tsv_files(visgraft, other):
    before = everything()
    status, _, error = visgraft("data", "remove", "a.tsv", other)
    assert status == 2 and f"{other}: it is not a TSV file" in error and everything() == before


def test_remove_knows_a_tsv_file_of_another_name_by_its_index(visgraft):
    write_tsv([["a", "b"]], "rows.txt")
    assert visgraft("data", "remove", "rows.txt")[0] == 0 and not list(Path().glob("rows.*"))


def test_remove_leaves_label_tables(visgraft):
    Path("ids.tsv").write_text(f"17\tred\t{'3fa9' * 32}\n")
    write_tsv([["path", "label"], ["d/red/0.png", "red"]], "indexed.tsv")
    for name in ("labels.tsv", "ids.tsv", "indexed.tsv"):
        assert "Use rm for label tables" in visgraft("data", "remove", name)[2] and Path(name).exists()
    pack_dataset("d", "p")
    for index in Path("p").glob("*.lineidx*"):
        index.unlink()
    assert visgraft("data", "remove", *Path("p").glob("*.tsv"))[0] == 0 and not list(Path("p").glob("*.tsv"))


def test_a_join_replaces_only_its_own_indexes(visgraft):
    words = ["data", "concat", "a.tsv", "--out", "all.tsv"]
    Path("all.lineidx").write_text("my notes")
    assert "your own work" in visgraft(*words)[2] and Path("all.lineidx").read_text() == "my notes"
    assert visgraft(*words, "--overwrite")[0] == visgraft("data", "index", "all.tsv")[0] == visgraft(*words)[0] == 0
    Path("all.tsv").unlink()
    assert visgraft(*words)[0] == 0


def test_predicted_values_in_the_data_folder_are_not_its_labels():
    rows = "".join(f"red/{name},{number}.5\n" for number, name in enumerate(["0.png", "1.jpg"]))
    Path("d/prices.csv").write_text("path,price\n" + rows)
    with predictions_file("d/found.csv", overwrite=False).writing() as partial:
        partial.write_text("path,price\n" + rows.replace(".5", ".25"))
    assert open_dataset("d", task="regress").source.endswith("prices.csv")


def test_an_edited_plan_is_kept():
    plan = match_weights(tiny(), tiny().state_dict())
    plan.save("plan.json")
    plan.save("plan.json")
    Path("plan.json").write_text(edited := Path("plan.json").read_text().replace("layer10", "layer01"))
    with pytest.raises(VisgraftError, match="overwrite=True"):
        plan.save("plan.json")
    assert Path("plan.json").read_text() == edited


@pytest.mark.filterwarnings("ignore:`torch.jit:FutureWarning")
def test_convert_can_go_without_the_check(visgraft):
    (model := tiny()).layer1[1].eps = 0.5
    torch.jit.save(torch.jit.script(model), "scripted.pt")
    words = ["weights", "convert", "scripted.pt", "--into", "training_support:tiny", "--out", "m.safetensors"]
    status, _, error = visgraft(*words, "--image-size", 16)
    assert status == 2 and "--no-check" in error
    assert visgraft(*words, "--image-size", 16, "--no-check")[0] == 0
