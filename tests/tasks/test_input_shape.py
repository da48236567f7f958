"""What a run's model gets to see."""

import json
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from pin_support import DETECTOR, command_line, record_of, samples_with_boxes

import visgraft
from visgraft.config.request import gather_request
from visgraft.core.errors import ConfigError
from visgraft.models import ModelSpec, Preprocessing, graft_model, save_model
from visgraft.models.blueprint import Blueprint
from visgraft.models.input_sizes import nearest_sizes, size_multiple, size_of_shape
from visgraft.tasks.framing import Framing
from visgraft.tasks.input_shape import chosen_input, input_settings, stored_input, typical_aspect
from visgraft.tasks.table import task_named

OWN = Preprocessing((64, 64), 0.95)
VIT = {"embed_dim": 8, "depth": 1, "num_heads": 1}
EXIF_ORIENTATION = 0x0112


def strips(count=12, height=24, width=72):
    """The class shows only in the last eighth."""
    pairs = [(np.full((height, width, 3), 120 + number, np.uint8), number % 2) for number in range(count)]
    for image, label in pairs:
        image[:, -width // 8 :] = (255, 0, 0) if label else (0, 0, 255)
    return pairs


def geometry(preprocessing):
    return preprocessing.size, preprocessing.crop_mode, round(preprocessing.crop_fraction, 3)


def chosen(*overrides, own=OWN, data=None, **described):
    """Also checks that a continued run gets the same from the settings that the first stored."""
    request = gather_request(None, {"task": "classify"}, overrides)
    size = request.settings.image_size or own.size
    own = replace(own, size=(size, size) if isinstance(size, int) else size)
    blueprint = Blueprint("test_resnet", **described)
    found = chosen_input(request, visgraft.open_dataset(data or strips()), blueprint, own)
    augment = task_named("classify").recipe.default_augment(found)
    stored = request.with_defaults(input_settings(found) | {"augment": augment}).settings
    size = stored.image_size
    assert stored_input(stored, blueprint, replace(own, size=(size, size) if isinstance(size, int) else size)) == found
    return geometry(found)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ((), ((32, 112), "squash", 1)),
        (("image_size=48",), ((48, 48), "squash", 1)),
        (("image_size=32x96",), ((32, 96), "squash", 1)),
        (("early_size=32",), ((64, 64), "squash", 1)),
        (("framing=crop",), ((64, 64), "center", 0.95)),
        (("model.keep_classes=[1, 2]",), ((64, 64), "center", 0.95)),
        (("model.keep_classes=[1, 2]", "framing=whole"), ((64, 64), "squash", 1)),
        (("augment=[HorizontalFlip, ColorJitter]",), ((32, 112), "squash", 1)),
        (("augment=[Resize, MixUp]",), ((32, 112), "squash", 1)),
        (("augment=[{Resize: [64, 64]}]",), ((64, 64), "squash", 1)),
        (("augment=[{Resize: [40, 90]}]", "image_size=48"), ((40, 90), "squash", 1)),
        (("augment=[Resize, {RandomCrop: {padding: 2}}]", "image_size=48"), ((48, 48), "squash", 1)),
        (("augment=[RandomResizedCrop]",), ((64, 64), "center", 0.95)),
        (("augment=[randaugment]",), ((64, 64), "center", 0.95)),
        (("augment=[RandomCrop]",), ((64, 64), "center", 0.95)),
        (("augment=[{RandomResizedCrop: 48}]",), ((48, 48), "center", 0.95)),
        (("augment=[{RandomResizedCrop: 48}]", "image_size=56"), ((56, 56), "center", 0.95)),
        (("augment=[{RandomResizedCrop: 64}]", "framing=whole"), ((64, 64), "squash", 1)),
        (("augment=[{Resize: 50}, {RandomCrop: 40}]",), ((40, 40), "center", 0.8)),
        (("augment=[{Resize: [50, 100]}, {CenterCrop: [40, 80]}]",), ((40, 80), "squash", 0.8)),
    ],
)
def test_the_settings_and_the_ops_decide(overrides, expected):
    assert chosen(*overrides) == expected


def test_crop_means_a_crop_for_a_model_that_was_published_without_one():
    assert chosen("framing=crop", own=Preprocessing((64, 64), 1.0, "squash")) == ((64, 64), "center", 0.875)


def test_a_model_file_keeps_its_framing_unless_it_cropped_for_another_task():
    stored = {"is_stored": True, "classes": ["a", "b"]}
    assert chosen(**stored) == ((64, 64), "center", 0.95)
    assert chosen(**stored, own=Preprocessing((64, 64), 1.0, "squash")) == ((64, 64), "squash", 1)
    assert chosen(**stored, task="regress")[1:] == ("squash", 1)


@pytest.mark.parametrize(
    ("data", "size"),
    [
        (strips(12, 72, 24), (112, 32)),
        (strips(12, 30, 40), (64, 64)),
        (strips(7, 20, 36) + strips(6, 36, 20), (64, 64)),
    ],
)
def test_only_images_that_are_typically_wide_or_tall_change_the_shape(data, size):
    assert chosen(data=data)[0] == size


def test_the_typical_shape_is_upright_and_reads_a_bounded_sample(tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = 6
    for number in range(300):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.new("RGB", (16, 8) if number % 30 else (8, 400)).save(folder / f"{number}.jpg", exif=exif)
    dataset, read = visgraft.open_dataset(tmp_path), []
    size_of = type(dataset).image_size
    monkeypatch.setattr(type(dataset), "image_size", lambda self, index: read.append(index) or size_of(self, index))
    assert typical_aspect(dataset) == pytest.approx(0.5)
    assert len(read) <= 256


@pytest.mark.parametrize(
    ("name", "options", "side", "size"),
    [
        ("test_resnet", {}, 224, (128, 384)),
        ("vit_small_patch14_dinov2", VIT, 112, (70, 196)),
        # 7x28 patches are as many as 14x14, so its weights would load, and be applied to the wrong places.
        ("gmlp_ti16_224", {}, 224, (224, 224)),
        # Loading cannot resample its table of positions.
        ("hiera_tiny_224", {"embed_dim": 8, "stages": (1, 1, 1, 1)}, 224, (224, 224)),
        ("torchvision.models:squeezenet1_1", {}, 96, (48, 160)),
    ],
)
def test_a_model_gets_a_shape_that_it_and_its_weights_can_take(name, options, side, size):
    state = torch.get_rng_state()
    assert size_of_shape(Blueprint(name, options, weights={}), (side, side), 4 if "mlp" in name else 3) == size
    assert torch.equal(torch.get_rng_state(), state)


def test_nearest_sizes_keep_the_pixels_and_the_shape():
    rng = np.random.default_rng(0)
    for aspect, side, multiple in zip(
        np.exp(rng.uniform(-2, 2, 200)), rng.integers(160, 600, 200), [14, 16] * 100, strict=True
    ):
        height, width = nearest_sizes(side**2, aspect, multiple)[0]
        assert height % multiple == width % multiple == 0
        assert (height * width, width / height) == pytest.approx((side**2, aspect), rel=0.2)


def test_a_framing_scales_in_the_models_multiples():
    multiple = size_multiple(timm.create_model("vit_small_patch14_dinov2", img_size=28, **VIT), (70, 196))
    wide, square = (Framing(Preprocessing(size, 1.0, "squash")) for size in [(70, 196), (112, 112)])
    assert geometry(wide.scaled(2, multiple).preprocessing) == ((140, 392), "squash", 1)
    assert wide.scaled(1, multiple) == wide
    assert square.scaled(1.44, multiple).preprocessing.size == (168, 168)


@pytest.mark.parametrize(("old", "new"), [((4, 4), (2, 8)), ((2, 8), (4, 4)), ((2, 8), (3, 9)), ((2, 8), (2, 8))])
def test_positions_keep_their_places_between_shapes(tmp_path, old, new):
    def graft(name, grid, **options):
        return graft_model(name, num_classes=2, image_size=[16 * side for side in grid], **options)

    first = graft("vit_tiny_patch16_224", old, weights=False, options=VIT)
    spec = ModelSpec(model=first.name, options=first.options, classes=["a", "b"], preprocessing=first.preprocessing)
    save_model(first.module, spec, tmp_path / "model.safetensors")
    table = first.module.pos_embed.detach()
    grid = table[:, 1:].unflatten(1, old).permute(0, 3, 1, 2)
    grid = torch.nn.functional.interpolate(grid, new, mode="bicubic", antialias=True).flatten(2).mT
    found = graft(tmp_path / "model.safetensors", new).module.pos_embed
    torch.testing.assert_close(found, torch.cat([table[:, :1], grid], dim=1))


def test_the_default_ops_keep_both_ends_in_view():
    preprocessing = Preprocessing((32, 96), 1.0, "squash", mean=(0,) * 3, std=(1,) * 3)
    image = np.zeros((50, 400, 3), np.uint8)
    image[:, :20, 0] = image[:, -20:, 2] = 255
    for task in ("classify", "multilabel", "regress"):
        pipeline = Framing(preprocessing).pipeline(task_named(task).recipe.default_augment(preprocessing))
        # Each end is a twentieth of the width.
        assert (pipeline([image] * 256).amax(dim=(2, 3))[:, ::2] > 0.9).float().mean() > 0.9


def test_a_run_on_wide_images_stores_its_shape_and_continues_exactly(tmp_path):
    options = {"embed_dim": 8, "depth": 1, "num_heads": 1}
    config = {"model": {"name": "vit_tiny_patch16_224", "options": options}, "epochs": 2, "batch_size": 6, "seed": 0}

    def run(out):
        return visgraft.train(strips(), config=config, weights=False, out=tmp_path / out, workers=0).folder

    whole = run("whole")
    assert geometry(visgraft.load(whole).spec.preprocessing) == ((128, 384), "squash", 1)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(visgraft.Run, "resume", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        run("stopped")
    stored = json.loads((tmp_path / "stopped" / "run.json").read_text())
    assert (stored["settings"]["framing"], stored["settings"]["image_size"]) == ("whole", [128, 384])
    assert (run("stopped") / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    again = record_of(strips(12, 24, 24), tmp_path / "again", model=whole)["settings"]
    assert (again["framing"], again["image_size"]) == ("whole", [128, 384])


@pytest.mark.parametrize("task", ["classify", "multilabel", "regress"])
def test_every_task_sees_the_end_of_a_strip(tmp_path, task):
    truth = {"classify": lambda label: label, "multilabel": lambda label: ["ab"[label]], "regress": float}[task]
    data = [(image, truth(label)) for image, label in strips()]
    run = visgraft.train(data, "test_resnet", task=task, weights=False, epochs=1, image_size=(32, 64), out=tmp_path)
    predictor = visgraft.load(run.folder, image_size=(32, 96))
    assert geometry(predictor.spec.preprocessing) == ((32, 96), "squash", 1)
    plain = np.full((24, 72, 3), 120, np.uint8)
    one, other = (each.as_json() | {"path": ""} for each in predictor.predict([plain, strips()[0][0]]))
    assert one != other


def test_a_preview_shows_the_shape_that_the_run_would_take(tmp_path):
    for number, (image, label) in enumerate(strips()):
        (folder := tmp_path / "data" / "ab"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    command_line(
        "data", "preview", tmp_path / "data", "--model", "test_resnet", "--count", 1, "--out", tmp_path / "p.png"
    )
    assert Image.open(tmp_path / "p.png").size == (288 + 12, 96 + 30)


@pytest.mark.parametrize(
    "typed", ["96x288", "96X288", " 96 x 288", "96\N{MULTIPLICATION SIGN}288", "96,288", (96, 288)]
)
def test_a_size_as_users_type_it(typed):
    assert gather_request(None, {"image_size": typed}, ()).settings.image_size == [96, 288]


@pytest.mark.parametrize("typed", ["96x", "0x96", "96x288x3", [96], [3, 96, 288], "wide", 20_000, 9.5])
def test_a_wrong_size_is_refused_with_the_right_form(typed):
    with pytest.raises(ConfigError, match=r"image_size is .*such as 96x288"):
        gather_request(None, {"image_size": typed}, ())


@pytest.mark.parametrize(("override", "said"), [("image_size=32x64", "Give one number"), ("framing=crop", "not apply")])
def test_a_detector_refuses_both(tmp_path, override, said):
    with pytest.raises(ConfigError, match=said):
        record_of(samples_with_boxes(10), tmp_path, override, config={"model": DETECTOR}, weights=False)
