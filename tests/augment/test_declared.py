import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from visgraft import VisgraftError
from visgraft import augment as A
from visgraft.augment.backends import AUTO_ON_CUDA
from visgraft.augment.declared import build_ops
from visgraft.augment.presets import PRESETS

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 20, 28, 3), dtype=np.uint8)

shares, sides = st.floats(0, 1), st.integers(1, 12)
sizes = sides | st.tuples(sides, sides)
spans = st.tuples(st.floats(0.01, 1), st.floats(0.01, 1)).map(sorted)
filters, samplings = st.sampled_from(["bicubic", "nearest", "area"]), st.sampled_from(["nearest", "bilinear"])
SIMPLE = {
    A.AutoContrast: st.builds(A.AutoContrast, shares),
    A.CenterCrop: st.builds(A.CenterCrop, sizes, rounding=st.just("floor")),
    A.ColorJitter: st.builds(A.ColorJitter, shares, spans, shares, st.floats(0, 0.5)),
    A.CutOut: st.builds(A.CutOut, sides, sides),
    A.Equalize: st.builds(A.Equalize, shares),
    A.GaussianBlur: st.builds(A.GaussianBlur, st.sampled_from([None, 5]), spans, shares),
    A.Grayscale: st.builds(A.Grayscale, shares),
    A.HorizontalFlip: st.builds(A.HorizontalFlip, shares),
    A.Posterize: st.builds(A.Posterize, st.integers(0, 8), shares),
    A.RandAugment: st.builds(A.RandAugment, st.integers(0, 3), sides, st.just(20), samplings, sides),
    A.RandomAffine: st.builds(A.RandomAffine, shares, st.none() | spans, st.none() | spans, spans | shares, samplings),
    A.RandomCrop: st.builds(A.RandomCrop, sizes, sizes),
    A.RandomErasing: st.builds(A.RandomErasing, shares, spans, spans, shares),
    A.RandomResize: st.builds(A.RandomResize, sizes, filters, max_size=st.none() | sides),
    A.RandomResizedCrop: st.builds(A.RandomResizedCrop, sizes, spans, spans, filters, antialias=st.booleans()),
    A.RandomRotation: st.builds(A.RandomRotation, shares | spans, samplings, st.just((1, 2, 3))),
    A.RandomSizeCrop: st.builds(A.RandomSizeCrop, sides, st.just(12)),
    A.Resize: st.builds(A.Resize, sizes, filters) | st.builds(A.Resize, sides, max_size=sides),
    A.Sharpness: st.builds(A.Sharpness, shares | spans),
    A.Solarize: st.builds(A.Solarize, sides, shares),
    A.TrivialAugment: st.builds(A.TrivialAugment, st.integers(2, 40), samplings),
    A.VerticalFlip: st.builds(A.VerticalFlip, shares),
}
LAST = {
    A.Rescale: st.builds(A.Rescale, st.floats(1e-9, 2), shares),
    A.Normalize: st.builds(A.Normalize, shares, st.just((0.2, 0.3, 0.4))),
    A.Mosaic: st.builds(A.Mosaic, shares, num_classes=st.none() | sides),
    A.MixUp: st.builds(A.MixUp, sides, shares, num_classes=st.none() | sides),
    A.CutMix: st.builds(A.CutMix, sides, shares, num_classes=st.none() | sides),
}
nested = st.recursive(
    st.one_of(*SIMPLE.values()),
    lambda inner: (
        st.builds(A.RandomApply, st.lists(inner, max_size=2), shares)
        | st.builds(A.RandomChoice, st.lists(inner | st.lists(inner, max_size=2), min_size=1, max_size=2))
    ),
    max_leaves=4,
)


def test_the_round_trip_covers_every_op():
    exported = {getattr(A, name) for name in A.__all__ if name in A.OPS}
    assert exported == {A.SingleChannel, *SIMPLE, *LAST, A.RandomApply, A.RandomChoice}


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.tuples(*SIMPLE.values(), nested, nested, *LAST.values()), st.sampled_from(["p.yaml", "p.JSON"]))
def test_a_saved_pipeline_comes_back_exactly(tmp_path_factory, ops, name):
    path = tmp_path_factory.mktemp("saved") / name
    pipeline = A.Pipeline(ops, "torch", layout="channels_last", dtype="bfloat16")
    pipeline.save(path)
    # An op's repr has all that it holds, with floats in full.
    assert repr(A.Pipeline.load(path)) == repr(pipeline)


def test_a_file_of_the_first_format_opens():
    loaded = A.Pipeline.load(Path(__file__).parents[1] / "fixtures" / "pipeline_v1.yaml")
    ops = [
        A.RandomResizedCrop(16, (0.5, 1)), A.RandomApply([A.ColorJitter(0.5)], 0.8),
        A.RandomChoice([A.HorizontalFlip(), []]), A.Normalize(0.5, 0.25),
    ]  # fmt: skip
    assert torch.equal(loaded(IMAGES, 3), A.Pipeline(ops, layout="nhwc")(IMAGES, 3))


def test_every_spelling_of_an_entry_gives_the_same_op():
    spellings = [{"name": "HorizontalFlip", "p": 0.5}, {"HorizontalFlip": {"p": 0.5}}, {"HorizontalFlip": None}]
    ops = build_ops([*spellings, {"HorizontalFlip": 0.5}, "HorizontalFlip", "flip"], {})
    assert list(map(repr, ops)) == ["HorizontalFlip(p=0.5)"] * 6


def test_defaults_go_only_to_the_ops_that_frame_images():
    entries = [{"RandomApply": {"ops": ["RandomResizedCrop"]}}, "RandAugment", "Resize", {"Resize": [4, 6]}]
    apply, policy, bounded, fixed = build_ops(entries, {"size": 9, "max_size": 15, "interpolation": "bicubic"})
    assert (apply.ops[0].size, apply.ops[0].interpolation, policy.interpolation) == ((9, 9), "bicubic", "nearest")
    assert (bounded.size, bounded.max_size, fixed.size, fixed.max_size) == (9, 15, (4, 6), None)
    with pytest.raises(VisgraftError, match="max_size"):
        build_ops([{"RandomSizeCrop": {"min_size": 2}}], {"max_size": 15})


OWN = """
from visgraft import augment as A
def darken(image, by=1): return image // by
def both(p=1.0): return [A.HorizontalFlip(p), A.VerticalFlip(p)]
"""


def test_a_file_imports_a_factory_or_a_function_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_declared_ops.py").write_text(OWN)
    (tmp_path / "p.yaml").write_text("- RandomChoice: [own_declared_ops:both]\n- own_declared_ops:darken: {by: 2}\n")
    with pytest.raises(VisgraftError, match=r"p\.yaml.*trust_code"):
        A.Pipeline.load("p.yaml")
    assert "own_declared_ops" not in sys.modules
    pipeline = A.Pipeline.load("p.yaml", trust_code=True)
    assert np.array_equal(pipeline(IMAGES).permute(0, 2, 3, 1), IMAGES[:, ::-1, ::-1] // 2)
    with pytest.raises(VisgraftError, match="cannot save the plain function"):
        pipeline.save("q.yaml")
    assert not (tmp_path / "q.yaml").exists()
    with pytest.raises(VisgraftError, match="Did you mean by"):
        build_ops([{"own_declared_ops:darken": {"byy": 2}}], {})


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_frames_images_alone_and_as_an_entry(name):
    pipeline = A.Pipeline.preset(name.upper(), 16, interpolation="bicubic")
    sizes = pipeline.batch(list(IMAGES)).sizes
    assert sizes.min() >= 9 and sizes.min(dim=1).values.max() <= 16 if name == "detr" else (sizes == 16).all()
    ops = build_ops([name], {"size": 16, "interpolation": "bicubic"})
    own = [repr(op) for op in pipeline.ops if not isinstance(op, A.Normalize)]
    assert own[len(own) - len(ops) :] == list(map(repr, ops))


def deep(levels):
    return ["flip"] if not levels else [{"RandomApply": deep(levels - 1)}]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (["HorizontalFlp"], "Did you mean HorizontalFlip"),
        ([{"ColorJitter": {"brightnes": 1}}], "Did you mean brightness"),
        ([{"HorizontalFlip": None, "p": 1}], "does not name one op"),
        ([{"HorizontalFlip": {"p": 1.5}}], r"0\.\.1"),
        ([{"Normalize": {"mean": 0, "std": 0}}], "above 0"),
        ([{"Normalize": {"mean": [0, 0], "std": 1}}], "mean must be one number"),
        ([{"Resize": {"size": 2, "antialias": "no"}}], "true or false"),
        (["Resize"], "size"),
        (None, "a list of ops"),
        ({"op": []}, "Did you mean ops"),
        ({"format_version": 2, "new": 1}, "Upgrade"),
        ({"op_type": "Map"}, "from_mindspore"),
        (["flip"] * 501, "more than 500"),
        (deep(17), "nested more than 16"),
    ],
)
def test_a_bad_declaration_is_refused(config, message):
    with pytest.raises(VisgraftError, match=message):
        A.Pipeline.from_config(config)


def test_a_misspelt_option_is_named_in_python_too():
    with pytest.raises(VisgraftError, match="Did you mean brightness"):
        A.ColorJitter(brightnes=0.4)


def test_explain_shows_the_passes_and_the_cut():
    pipeline = A.Pipeline.preset("imagenet")
    assert pipeline.explain().splitlines() == [
        "1 pass, giving float32 nchw on cpu",
        "  pass 1 on cpu (numba): RandomResizedCrop, HorizontalFlip, ColorJitter, Normalize",
    ]
    assert pipeline.explain("cuda").splitlines()[1:] == [
        "  pass 1 on cpu (numba): RandomResizedCrop, HorizontalFlip",
        "  uint8 crosses to cuda",
        f"  pass 2 on cuda ({AUTO_ON_CUDA}): ColorJitter, Normalize",
    ]
    text = A.Pipeline([A.RandomErasing(), A.Resize(8), A.MixUp()]).explain("cuda")
    assert "2 passes" in text and "whole batch: MixUp" in text and "because an erased box" in text
