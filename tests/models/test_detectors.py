import json

import pytest
import torch
import transformers
from detection_support import OLD_CLASSES, SETTINGS, publish

from visgraft import VisgraftError
from visgraft.models import ModelSpec, graft_model, read_model, save_model
from visgraft.models.build import graft_detector


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detr")
    return folder, publish(folder)


def target(count):
    near = torch.rand(count, 2) * 30
    return {"boxes": torch.cat([near, near + 5 + torch.rand(count, 2) * 25], dim=1), "labels": torch.arange(count) % 2}


@pytest.mark.parametrize("kind", SETTINGS)
def test_each_kind_reads_as_in_transformers_and_takes_new_classes(tmp_path, kind):
    theirs = publish(tmp_path, kind)
    module, spec = read_model(tmp_path)
    assert (spec.task, spec.classes) == ("detect", OLD_CLASSES)
    images = torch.randn(2, 3, 64, 64)
    (scores, boxes), expected = module(images), theirs(pixel_values=images)
    probabilities = expected.logits.sigmoid() if expected.logits.shape[2] == 4 else expected.logits.softmax(2)[..., :4]
    torch.testing.assert_close(scores, probabilities)
    torch.testing.assert_close(boxes, transformers.image_transforms.center_to_corners_format(expected.pred_boxes))

    grafted = graft_detector(tmp_path, classes=["a", "b"])
    for counts in ((2, 0), (0, 0)):
        *_, losses = grafted.module.train()(images, None, [target(count) for count in counts])
        assert 0 < losses.sum() < torch.inf
        losses.sum().backward()
    spec = ModelSpec(
        model=grafted.name, options=grafted.options, task="detect", classes=["a", "b"],
        preprocessing=grafted.preprocessing,
    )  # fmt: skip
    save_model(grafted.module, spec, tmp_path / "ours.safetensors")
    again, read = read_model(tmp_path / "ours.safetensors")
    assert read == spec
    torch.testing.assert_close(again(images), grafted.module.eval()(images), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["detr", "conditional_detr"])
def test_the_losses_of_parts_add_up_to_that_of_transformers_for_the_whole(tmp_path, kind):
    theirs = publish(tmp_path, kind)
    module, _ = read_model(tmp_path)
    images, targets = torch.randn(3, 3, 64, 96), [target(5), target(0), target(1)]
    padding = torch.zeros(3, 64, 96, dtype=torch.bool)
    padding[0, :, 64:] = True
    to_centres = transformers.image_transforms.corners_to_center_format
    labels = [
        {"class_labels": each["labels"], "boxes": to_centres(each["boxes"] / torch.tensor([width, 64] * 2))}
        for each, width in zip(targets, (64, 96, 96), strict=True)
    ]
    sums = sum(module(images[[n]], padding[[n]], [targets[n]])[2] for n in range(3))
    ours = (sums / torch.tensor(module.normalisers(3, 6))).sum()
    torch.testing.assert_close(ours, theirs(images, (~padding).long(), labels=labels).loss)


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_fine_tune_starts_from_the_published_boxes(tmp_path, kind):
    theirs = publish(tmp_path, kind)
    with torch.no_grad():
        # A new norm changes nothing when it is applied twice.
        for layer in theirs.modules():
            if isinstance(layer, torch.nn.LayerNorm):
                layer.bias.normal_()
    theirs.save_pretrained(tmp_path)
    images = torch.randn(1, 3, 64, 64)
    _, boxes = graft_detector(tmp_path, classes=OLD_CLASSES).module.eval()(images)
    torch.testing.assert_close(boxes, read_model(tmp_path)[0](images)[1], atol=1e-6, rtol=0)


def test_a_known_class_keeps_its_row_and_a_new_one_starts_undecided(detr):
    folder, theirs = detr
    old = theirs.class_labels_classifier
    head = graft_detector(folder, classes=["new", "red"]).module.model.class_labels_classifier
    assert torch.equal(head.weight, old.weight[[4, 2, 4]]) and torch.equal(head.bias[1:], old.bias[[2, 4]])
    scores, _ = graft_detector(folder, classes=list("abcde")).module(torch.randn(1, 3, 64, 64))
    torch.testing.assert_close(scores, torch.full_like(scores, 0.1))
    picked = graft_detector(folder, classes=["x", "y"], keep_classes=[3, 1]).module.model.class_labels_classifier
    assert torch.equal(picked.weight, old.weight[[3, 1, 4]])


@pytest.mark.parametrize(("rows", "message"), [([0, 4], "row 4"), ([1], "1 rows.*2 classes")])
def test_rows_that_do_not_fit_are_refused(detr, rows, message):
    with pytest.raises(VisgraftError, match=message):
        graft_detector(detr[0], classes=["x", "y"], keep_classes=rows)


def test_the_image_size_is_the_shorter_side(detr):
    assert graft_detector(detr[0], classes=["a"], image_size=480).preprocessing.size == (480, 800)


def test_a_model_for_the_other_task_is_refused(detr):
    with pytest.raises(VisgraftError, match="is a detector"):
        graft_model(detr[0], num_classes=2)


@pytest.mark.parametrize(
    "change",
    [
        {"backbone_config": None, "backbone": "someone/backbone"},
        {"backbone_config": {"model_type": "timm_backbone", "backbone": "local-dir:elsewhere"}},
        {"backbone_config": {"model_type": "timm_wrapper"}},
    ],
)
def test_a_backbone_from_elsewhere_needs_trust(tmp_path, change):
    publish(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(VisgraftError, match="--trust-code"):
        read_model(tmp_path)
