"""Each page's Python blocks run in order, in a folder that holds small versions of the files that they name."""

import hashlib
import json
import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
import torch
import torchvision
from dense_support import write_stored_model
from manual_support import PAGES, ROOT, blocks
from PIL import Image
from training_support import Tiny, draw_photos

import visgraft

FIXTURES = ROOT / "tests" / "fixtures"
WITH_EXAMPLES = [name for name, page in PAGES.items() if blocks(page, "python")]


def run(name, names=None, stand_ins=None):
    """Run a page with `names` defined and each key of `stand_ins` replaced by its value. Returns its variables."""
    found = blocks(PAGES[name], "python")
    assert found
    # Blank lines in front make a traceback show the page's own line.
    sources = ["\n" * (block.map[0] + 1) + block.content for block in found]
    for old, new in (stand_ins or {}).items():
        assert any(old in source for source in sources), f"{name} no longer has {old}"
        sources = [source.replace(old, new) for source in sources]
    variables = {"__name__": "__main__"} | (names or {})
    for source in sources:
        exec(compile(source, PAGES[name], "exec"), variables)
    return variables


def draw_boxes(folder, name, **about_image):
    """A COCO file of three images of different shapes, each with a box."""
    Path(folder).mkdir()
    images, boxes = [], []
    for number, (width, height) in enumerate([(60, 40), (40, 60), (50, 50)]):
        Image.new("RGB", (width, height), "red").save(f"{folder}/{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": width, "height": height} | about_image)
        box = {"id": number, "image_id": number, "category_id": 1, "bbox": [5, 5, 30, 30]}
        box["segmentation"] = [[5, 5, 35, 5, 35, 35, 5, 35]]
        boxes.append(box | ({"tokens_positive": [[2, 5]]} if about_image else {}))
    content = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "cat"}]}
    Path(folder, name).write_text(json.dumps(content))


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for registry in (visgraft.models.MODELS, visgraft.training.OPTIMIZERS):
        monkeypatch.setattr(registry, "_factories", dict(registry._factories))


@pytest.fixture
def server(tmp_path):
    """The address at which the working directory is served."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as running:
        Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_every_page_with_examples_has_a_test():
    wanted = {f"test_{name.removesuffix('.md').replace('-', '_').lower()}" for name in WITH_EXAMPLES}
    assert wanted - set(globals()) == set()


@pytest.mark.hub
def test_multilabel():
    assert run("multilabel.md")["result"].metrics["map"] > 0.9


@pytest.mark.hub
def test_regression():
    page = run("regression.md")
    assert page["result"].metrics["r2"] > 0.2 and page["estimate"].values


def test_augmentation():
    draw_photos(Path("flowers"), 2)
    page = run("augmentation.md", {"images": torch.zeros(2, 40, 50, 3, dtype=torch.uint8)})
    assert page["out"].shape == (2, 3, 224, 224) and page["batch"].images.shape == (6, 3, 224, 224)


@pytest.mark.hub
def test_batches():
    draw_boxes("coco", "train.json")
    draw_boxes("grounding", "captions.json", caption="a cat on a mat")
    page = run("batches.md")
    assert page["batch"].positive_map.nonzero()[:, 1].tolist() == [2, 2, 2]


def test_boxes():
    draw_boxes("coco", "val.json")
    page = run("boxes.md")
    assert page["sample"].boxes.tolist() == [[5, 5, 35, 35]] and page["class_map"].sum() == 900


def test_checkpoints():
    with visgraft.Run("run") as own:
        run("checkpoints.md", {"model": Tiny(), "run": own, "world": visgraft.setup(seed=3, device="cpu")})
    assert json.loads(Path("run/provenance.json").read_text())["seed"] == 3


def test_configuration():
    draw_photos(Path("demo"), 3)
    page = run("configuration.md")
    assert visgraft.load(page["result"].folder).module[0].out_channels == 8


def test_data():
    assert len(run("data.md")["dataset"].classes) == 5


def test_detection(capsys):
    from detection_support import publish

    publish(Path("runs/bccd"))
    draw_photos(Path("photos"), 1)
    page = run("detection.md", {"visgraft": visgraft, "images": torch.rand(1, 3, 64, 64)}, {"=0.3": "=0.01"})
    assert page["boxes"].shape == (1, 6, 4) and "0.png" in capsys.readouterr().out


def test_segmentation(capsys):
    write_stored_model("segment", "camvid.safetensors")
    draw_photos(Path("photos"), 1)
    names = {"visgraft": visgraft, "images": torch.rand(1, 3, 64, 64)}
    page = run("segmentation.md", names, {"runs/camvid": "camvid.safetensors"})
    assert page["logits"].shape[2:] == (16, 16) and "0.png" in capsys.readouterr().out


def test_export(capsys):
    shutil.copy(FIXTURES / "export_v1.onnx", "flowers.onnx")
    Image.new("RGB", (60, 40), "red").save("rose.jpg")
    page = run("export.md")
    assert capsys.readouterr().out.strip() in json.loads(page["metadata"]["classes"])


def test_images():
    for name in ("scans/a", "scans/b", "new_scans/a"):
        Path(name).mkdir(parents=True)
        Image.new("I;16", (8, 8), 300 if "new" in name else 4095).save(f"{name}/1.png")
    assert run("images.md")["more"][0].image.max() == round(300 / 4095 * 255)


@pytest.mark.hub
def test_models():
    page = run("models.md")
    assert [each.shape[-1] for each in page["maps"]] == [8, 4, 2] and page["spec"].classes == ["cat", "dog"]


def test_masks():
    assert run("masks.md")["dataset"].classes == ["soil", "crop"]


@pytest.mark.hub
def test_notebooks():
    draw_photos(Path("demo/train"), 3)
    draw_photos(Path("demo/val"), 1)
    page = run("notebooks.md")
    assert (
        page["table"].shape == (3, 5) and page["probabilities"].shape == (3, 3) and page["features"].shape == (3, 512)
    )


def test_own_code(capsys):
    draw_photos(Path("demo/train"), 3)
    draw_photos(Path("demo/val"), 1)
    page = run("own-code.md", stand_ins={"num_classes=5": "num_classes=3", "image_size=32": "image_size=32, epochs=1"})
    assert "val_kappa" in capsys.readouterr().out and torch.equal(
        page["predictor"].module.fc.bias, page["module"].fc.bias
    )


def test_offload():
    pixels = torch.randint(256, (2, 16, 16, 3), dtype=torch.uint8)
    page = run("offload.md", {"data_loader": [(pixels, torch.tensor([3, 7]))], "backbone": Tiny(), "pixels": pixels})
    assert page["soft_labels"].shape == (2, 10) and page["logits"].shape == (2, 3)


def test_own_loop():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    Path("job.yaml").write_text("epochs: 3\n")
    Path("output").mkdir()
    Path("output/model_0012000.pth").touch()
    Path("output/last_checkpoint").write_text("output/model_0012000.pth")
    names = {
        "dataset": torch.rand(100, 2),
        "build_everything": lambda: (model, optimizer, schedule),
        "train_step": lambda batch: model(batch).square().mean(),
    }
    page = run("own-loop.md", names)
    page["run"].close()
    assert len(Path("runs/mine/metrics.jsonl").read_text().splitlines()) == 20
    assert (page["config"].epochs, page["config"].lr, page["step"]) == (3, 1e-4, 12000)


def test_replacing_helpers():
    torch.save(visgraft.build_model("resnet18", weights=False).state_dict(), "resnet18.pth")
    shutil.copy(FIXTURES / "mindspore" / "pipelines" / "imagenet_train.serialize.json", "pipeline.json")
    assert not run("replacing-helpers.md")["model"].conv1.weight.requires_grad


@pytest.mark.hub
def test_tags_and_values():
    assert run("tags-and-values.md")["dataset"].classes == ["value"]


def test_training():
    draw_photos(Path("demo/train"), 3)
    draw_photos(Path("demo/val"), 1, seed=1)
    page = run("training.md", stand_ins={"epochs=1": "epochs=1, image_size=32"})
    assert page["result"].metrics["count"] == 3 and len(page["prediction"].top) == 2


def test_tsv():
    run("tsv.md")
    assert list(Path().iterdir()) == []


@pytest.mark.hub
def test_weight_files(server):
    torch.save({"state_dict": {"w": torch.zeros(1)}, "state_dict_ema": {"w": torch.ones(1)}}, "checkpoint.pth")
    digest = hashlib.sha256(shutil.copy(Path("checkpoint.pth"), Path("net.ckpt")).read_bytes()).hexdigest()
    page = run("weight-files.md", stand_ins={"https://example.org": server, "9f86d081": digest[:8]})
    assert page["tensors"]["w"].item() == 1


@pytest.mark.hub
def test_weights():
    reference, images = torchvision.models.resnet50(num_classes=5).eval(), torch.rand(1, 3, 32, 32)
    torch.save(reference.state_dict(), "last.pth")
    names = {"images": images, "expected_logits": reference(images).detach(), "reference_module": reference}
    page = run("weights.md", names)
    assert page["plan"].status == "verified" and torch.equal(page["model"].fc.weight, reference.fc.weight)
