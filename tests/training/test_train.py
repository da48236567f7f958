import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from training_support import draw_photos, lines_of, same_weights, snapshot, tiny, train, weights_of

import visgraft
from visgraft import VisgraftError
from visgraft import augment as A

LAST = "final_model=last"


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Starting weights for another number of classes, and the overrides that use them."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("start") / "start.safetensors"
    state = tiny(num_classes=10).state_dict()
    save_file(state, path)
    return state, [f"model.weights={path}", "model.pretrained=true"]


def test_a_run_learns_and_fills_its_folder(photos, tmp_path):
    result = train(photos, tmp_path / "run", "epochs=8")
    assert (result.metrics["accuracy"], result.metrics["count"]) == (1.0, 7)
    names = {"config.yaml", "provenance.json", "metrics.jsonl", "summary.json", "model.safetensors", "report.html"}
    assert names <= {path.name for path in result.folder.iterdir()}
    summary = json.loads((result.folder / "summary.json").read_text())
    assert (summary["steps"], summary["metrics"]) == (24, result.metrics)
    lines = lines_of(result.folder)
    assert [line["step"] for line in lines] == list(range(1, 25))
    assert [line["step"] for line in lines if "val_accuracy" in line] == list(range(3, 25, 3))
    rates = [line["lr"] for line in lines]
    assert rates[0] < rates[1] < rates[2] == 0.02 and rates[13] == pytest.approx(0.01) and 0 < rates[-1] < 2e-4


def test_the_steps_are_those_of_a_plain_torch_loop(photos, tmp_path, start):
    overrides = ["model.fit_head=false", "model.batchnorm=update", "model.options.plain=true", "optim.clip=0.1"]
    overrides += ["framing=crop", "precision=fp32"]
    torch.manual_seed(0)
    model = tiny(plain=True)
    first = {name: value.clone() for name, value in model.state_dict().items()}
    train(photos, tmp_path, *overrides, LAST, "model.pretrained=true", "optim.ema=0.3", weights=first)

    normalize = A.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    pipeline = A.Pipeline([A.RandomResizedCrop(16, (0.35, 1)), A.HorizontalFlip(), normalize])
    loader = visgraft.Loader(visgraft.open_dataset(photos, "train"), pipeline, 8, seed=1)
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decay], "weight_decay": 0.05 * decay}
        for decay in (0, 1)
    ]
    optimizer, average = torch.optim.AdamW(groups), first
    for batch, line in zip([*loader.epoch(0), *loader.epoch(1)], lines_of(tmp_path), strict=True):
        for group in optimizer.param_groups:
            group["lr"] = line["lr"]
        loss = F.cross_entropy(model(batch.images), batch.labels, label_smoothing=0.1)
        assert loss.item() == pytest.approx(line["loss"], abs=1e-4)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        decay = min(0.3, line["step"] / (line["step"] + 9))
        average = {name: decay * average[name] + (1 - decay) * value for name, value in model.state_dict().items()}
    torch.testing.assert_close(weights_of(tmp_path), average, atol=1e-4, rtol=0)


def test_accumulation_gives_the_step_of_the_whole_batch(photos, tmp_path):
    for pieces in (1, 3, 7):
        train(
            photos,
            tmp_path / str(pieces),
            "model.options.plain=true",
            "optim.name=sgd",
            LAST,
            f"optim.accumulate={pieces}",
        )
        torch.testing.assert_close(weights_of(tmp_path / str(pieces)), weights_of(tmp_path / "1"), atol=1e-6, rtol=0)


def test_workers_and_cache_change_nothing_but_the_seed_does(photos, tmp_path):
    train(photos, tmp_path / "a", "workers=0", "data.cache=off")
    train(photos, tmp_path / "b", "workers=3", "data.cache=disk")
    train(photos, tmp_path / "c", "seed=2")
    assert same_weights(tmp_path / "a", tmp_path / "b") and not same_weights(tmp_path / "a", tmp_path / "c")


def test_the_saved_config_repeats_a_run_whose_seed_was_drawn(photos, tmp_path):
    train(photos, tmp_path / "a", "seed=null")
    visgraft.train(config=tmp_path / "a/config.yaml", out=tmp_path / "b")
    assert same_weights(tmp_path / "a", tmp_path / "b")
    assert (tmp_path / "a/config.yaml").read_text() == (tmp_path / "b/config.yaml").read_text()


def test_a_folder_its_table_and_its_packed_form_give_the_same_weights(tmp_path):
    from visgraft.data.pack.write import pack_dataset

    folder = draw_photos(tmp_path / "photos", 8)
    rows = [f"{path.parent.name}/{path.name};{path.parent.name}" for path in sorted(folder.glob("*/*"), reverse=True)]
    pack_dataset(folder, tmp_path / "packed")
    train(folder, tmp_path / "a")
    (folder / "labels.csv").write_text("\n".join(["File;Class", *rows]))
    train(folder / "labels.csv", tmp_path / "b")
    train(tmp_path / "packed", tmp_path / "c")
    assert same_weights(tmp_path / "a", tmp_path / "b") and same_weights(tmp_path / "a", tmp_path / "c")


def test_a_dataset_in_memory_trains(tmp_path):
    pairs = [(np.full((20, 20, 3), 200 * (index % 2) + index, np.uint8), index % 2) for index in range(20)]
    assert train(pairs, tmp_path, "epochs=6").metrics.items() >= {"accuracy": 1.0, "count": 4}.items()


def test_the_head_alone_is_fitted_before_the_first_step(photos, tmp_path, start):
    state, overrides = start
    assert train(photos, tmp_path, *overrides, "epochs=0").metrics["accuracy"] == 1.0
    saved = weights_of(tmp_path)
    assert all(torch.equal(saved[name], state[name]) for name in state if not name.startswith("fc."))


def test_the_best_model_is_kept_unless_the_last_is_asked_for(photos, tmp_path, start, caplog):
    # Only a head that will be tuned is fitted to smoothed labels.
    ruinous = [*start[1], "optim.lr=50", "optim.weight_decay=0.01", "optim.label_smoothing=0"]
    with pytest.raises(VisgraftError, match="diverged"):
        train(photos, tmp_path / "last", *ruinous, LAST)
    assert train(photos, tmp_path / "best", *ruinous).metrics["accuracy"] == 1.0
    assert "diverged" in caplog.text
    train(photos, tmp_path / "head", *ruinous, "epochs=0")
    assert same_weights(tmp_path / "best", tmp_path / "head")


@pytest.mark.parametrize(("unfreeze", "stays"), [("[]", True), ("[{epoch: 1, pattern: layer1}]", False)])
def test_frozen_layers_stay_equal_through_decay_and_averaging(photos, tmp_path, start, unfreeze, stays):
    state, overrides = start
    more = ["model.batchnorm=update", "optim.ema=0.9", LAST, f"model.unfreeze={unfreeze}"]
    train(photos, tmp_path, *overrides, *more, freeze="layer1")
    saved = weights_of(tmp_path)
    unchanged = {name for name in state if name.startswith("layer") and torch.equal(saved[name], state[name])}
    assert unchanged == {name for name in state if stays and name.startswith("layer1.")}


def test_a_last_batch_of_one_image_trains_or_is_dropped(photos, tmp_path):
    train(photos, tmp_path / "kept", "batch_size=10", "image_size=7")
    train(photos, tmp_path / "dropped", "batch_size=10", "drop_last=true")
    assert (len(lines_of(tmp_path / "kept")), len(lines_of(tmp_path / "dropped"))) == (6, 4)


def test_the_config_names_a_users_optimiser_and_op(photos, tmp_path):
    A.OPS.register(lambda strength: [A.VerticalFlip(), A.ColorJitter(strength)], name="wobble")
    train(photos, tmp_path / "a", "augment=[{name: wobble, strength: 0.3}]", "optim.name=torch.optim:SGD")
    spelled_out = "augment=[VerticalFlip, {name: ColorJitter, brightness: 0.3}]"
    train(photos, tmp_path / "b", spelled_out, "optim.name=sgd", "optim.options.momentum=0")
    assert same_weights(tmp_path / "a", tmp_path / "b")


def test_a_loss_that_is_not_finite_stops_the_run(photos, tmp_path):
    with pytest.raises(VisgraftError, match=r"at step \d.*not finite.*lower --lr"):
        train(photos, tmp_path, "optim.lr=1e30", "optim.name=sgd")
    assert not (tmp_path / "model.safetensors").exists()


def test_a_damaged_image_is_named_first_or_skipped_on_request(photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    (data / "train/red/broken.jpg").write_bytes((data / "train/red/1.jpg").read_bytes()[:-200])
    with pytest.raises(VisgraftError, match=r"broken\.jpg"):
        train(data, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    train(data, tmp_path / "run", "data.on_error=skip")
    train(photos, tmp_path / "clean")
    assert json.loads((tmp_path / "run/summary.json").read_text())["skipped"] == 1
    assert same_weights(tmp_path / "run", tmp_path / "clean")


def test_an_image_past_the_pixel_limit_is_refused(photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    Image.new("1", (30_000, 30_000)).save(data / "train/red/huge.png")
    with pytest.raises(VisgraftError, match=r"huge\.png.*pixels"):
        train(data, tmp_path / "run")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epoch=3", "Did you mean epochs"),
        ("optim.learning_rate=1", "optim.learning_rate"),
        ("batch_size=0", "batch_size"),
        ("optim.lr=.nan", "optim.lr"),
        ("model.name=resnet-18", "Did you mean resnet18"),
        ("model.weights=x.pth", "weights are given too"),
        ("optim.name=adamv", "Did you mean adamw"),
        ("optim.options.beta=1", "Did you mean betas"),
        ("augment=[HorizontalFlop]", "Did you mean HorizontalFlip"),
        ("augment=[{name: Normalize, mean: 0, std: 1}]", "own normalisation"),
        ("model.freeze=layer2", "matches no parameter"),
        ("model.freeze=*", "nothing to train"),
        ("model.unfreeze=[{epoch: 1, pattern: fc}]", "none of that is frozen"),
        ("image_size=2", "cannot take images of 2x2"),
        ("augment=flop", "Did you mean flip"),
        ("device=gpu", "unknown device"),
    ],
)
def test_a_wrong_setting_is_named_before_anything_is_written(photos, tmp_path, override, message):
    with pytest.raises(VisgraftError, match=message):
        train(photos, tmp_path / "run", override)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["notes.txt", "config.yaml", "model.safetensors", "run.json"])
def test_a_folder_that_holds_something_else_is_left_alone(photos, tmp_path, name):
    (tmp_path / name).write_text("{}")
    before = snapshot(tmp_path)
    with pytest.raises(VisgraftError, match="something other than a visgraft run"):
        train(photos, tmp_path)
    with pytest.raises(VisgraftError, match="it is a file"):
        train(photos, tmp_path / name)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_mixed_precision_learns(photos, tmp_path, device, precision):
    assert train(photos, tmp_path, f"device={device}", f"precision={precision}", "epochs=10").metrics["accuracy"] == 1.0


@visgraft.models.MODELS.register
def pooled_norm_net(num_classes):
    layers = [torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.AdaptiveAvgPool2d(1), torch.nn.BatchNorm2d(4)]
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(4, num_classes))


@pytest.mark.parametrize(
    ("settings", "updates"),
    [(["batch_size=1"], [21, 0]), (["batch_size=3", "optim.accumulate=3"], [21, 0]), (["batch_size=5"], [4, 4])],
)
def test_statistics_follow_single_images_only_in_a_run_that_has_no_larger_parts(photos, tmp_path, settings, updates):
    train(photos, tmp_path, "model.name=pooled_norm_net", "epochs=1", *settings)
    assert [weights_of(tmp_path)[f"{layer}.num_batches_tracked"].item() for layer in (1, 3)] == updates
