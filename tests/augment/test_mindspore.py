"""Against what MindSpore 2.10 itself wrote: its pipeline files, and the outputs of its CPU ops."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from visgraft import VisgraftError
from visgraft import augment as A

FIXTURES = Path(__file__).parents[1] / "fixtures" / "mindspore"
CASES = json.loads((FIXTURES / "ops_oracle_cases.json").read_text())
ORACLE = np.load(FIXTURES / "ops_oracle.npz")
IMAGES = ORACLE["input"]
# What one grey level is on the scale of a case's output.
LEVEL = {"rescale": 1 / 255, "totensor": 1 / 255, "normalize": 1 / 58}
REFUSED = {
    "pyfunc.serialize": "<lambda> is a Python function",
    "concat_branch_maps.serialize": "branches of its Concat have different maps",
    "totensor.offload": "in Normalize, is_hwc is false",
}


def op(name, **params):
    return {"tensor_op_name": name, "tensor_op_params": params or None}


def mapped(*operations, column="image", **more):
    return {"op_type": "Map", "input_columns": [column], "operations": list(operations), **more}


def load(name):
    return A.Pipeline.from_mindspore(FIXTURES / "pipelines" / f"{name}.json")


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("case", CASES)
def test_each_op_gives_what_mindspore_gives(case, backend):
    out = A.Pipeline.from_mindspore([mapped(CASES[case])], backend=backend)(IMAGES).numpy()
    truth = ORACLE[f"cpu/{case}"]
    assert (out.shape, out.dtype) == (truth.shape, truth.dtype)
    if f"cpu_variants/{case}" in ORACLE:  # Both shuffle the colour steps, so any order is right.
        error = np.abs(ORACLE[f"cpu_variants/{case}"] - out[0].astype(float)).mean(axis=(1, 2, 3)).min()
    else:
        error = np.abs(truth - out.astype(float)).mean()
    assert error <= LEVEL.get(case, 1)


@pytest.mark.parametrize("name", sorted(path.stem for path in (FIXTURES / "pipelines").iterdir()))
def test_each_file_runs_or_is_refused_with_the_reason(name):
    if name in REFUSED:
        with pytest.raises(VisgraftError, match=f"{name}.*{REFUSED[name]}"):
            load(name)
        return
    pipeline = load(name)
    out = pipeline(IMAGES)
    text = (FIXTURES / "pipelines" / f"{name}.json").read_text()
    assert out.shape[1 if "HwcToChw" in text or "ToTensor" in text else 3] == 3 and out.isfinite().all()
    assert repr(A.Pipeline.from_config(pipeline.to_config())) == repr(pipeline)


@pytest.mark.parametrize("name", ["two_maps.serialize", "two_maps.offload"])
def test_maps_run_in_their_order(name):
    expected = (IMAGES[:, :, ::-1] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(load(name)(IMAGES), expected.transpose(0, 3, 1, 2), atol=1e-5)


@pytest.mark.parametrize("name", ["label_map.serialize", "label_map.offload", "normalize_chw.offload"])
def test_only_the_maps_on_the_images_count(name):
    np.testing.assert_allclose(load(name)(IMAGES), ORACLE["cpu/normalize"].transpose(0, 3, 1, 2), atol=1e-5)


def test_columns_are_followed_through_renames_and_zips():
    across, down = mapped(op("HorizontalFlip")), mapped(op("VerticalFlip"))
    renamed = {"op_type": "Rename", "input_columns": ["image"], "output_columns": ["other"], "children": [down]}
    zipped = {"op_type": "Zip", "children": [across, renamed]}
    assert np.array_equal(A.Pipeline.from_mindspore(zipped)(IMAGES), IMAGES[:, :, ::-1])
    assert np.array_equal(A.Pipeline.from_mindspore(zipped, column="other")(IMAGES), IMAGES[:, ::-1])
    assert np.array_equal(A.Pipeline.from_mindspore(renamed)(IMAGES), IMAGES[:, ::-1])
    twice = {"op_type": "Concat", "children": [across, across]}
    assert np.array_equal(A.Pipeline.from_mindspore(twice)(IMAGES), IMAGES[:, :, ::-1])


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_cut_out_hides_each_pixel_as_often_as_mindspore_does(backend):
    operations = op("Rescale", rescale=1, shift=-9), op("CutOut", length=3, num_patches=1)
    out = A.Pipeline.from_mindspore([mapped(*operations)], backend=backend)(np.ones((1000, 4, 5, 1), np.uint8))
    assert out.unique().tolist() == [-8, 0]
    # A square starts at -length..side, and three of those starts cover a pixel.
    assert torch.allclose((out == 0).float().mean(dim=0), torch.tensor(3 / 8 * 3 / 9), atol=0.04)


CROP = {"size": [4, 4], "padding": [1, 1, 1, 1], "pad_if_needed": False, "fill_value": [0, 0, 0], "padding_mode": 0}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([mapped(op("RandomSolarize"))], "RandomSolarize is not supported"),
        ([mapped(op("RandomHorizontalFlip", prob=2))], r"in RandomHorizontalFlip.*0\.\.1"),
        ([mapped(op("RandomHorizontalFlip", probb=1))], "Did you mean prob"),
        ([mapped(op("Resize", size=[2]))], "'interpolation' is missing"),
        ([mapped(op("RandomCrop", **CROP | {"padding_mode": 2}))], "only black padding"),
        ([mapped(op("Rescale", rescale=1, shift=1), op("RandomCrop", **CROP))], "Rescale or Normalize came first"),
        ([mapped(op("HwcToChw"), op("VerticalFlip"))], "takes HWC"),
        ([mapped(op("RandomApply", prob=0.5, transforms=[op("HwcToChw")]))], "cannot be random"),
        ([mapped(op("TypeCast", data_type="int32"))], "cannot become int32"),
        ([mapped(op("VerticalFlip"), input_columns=["image", "mask"])], "several columns"),
        ([mapped(op("VerticalFlip"), column=name) for name in "ab"], "column="),
        ([mapped(*[op("VerticalFlip")] * 501)], "more than 500"),
        ({"ops": []}, "no MindSpore node"),
        ([mapped(3)], "no tensor_op_name"),
    ],
)
def test_what_cannot_be_matched_is_refused(document, message):
    with pytest.raises(VisgraftError, match=message):
        A.Pipeline.from_mindspore(document)
