import numpy as np
import pytest
from detection_support import draw_scenes
from PIL import Image
from typer.testing import CliRunner

from visgraft import VisgraftError
from visgraft.cli.app import app


def preview(data, out, *options):
    result = CliRunner().invoke(
        app, ["data", "preview", str(data), "--out", str(out), *options], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return np.asarray(Image.open(out))


def test_the_grid_shows_the_augmented_pixels(tmp_path):
    for name in ("a", "b"):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(5):
            Image.new("RGB", (40, 30), (200, 100, 50)).save(tmp_path / "data" / name / f"{number}.png")
    grid = preview(
        tmp_path / "data",
        tmp_path / "g.png",
        "--count",
        "3",
        "--model",
        "resnet18",
        "--image-size",
        "32",
        "--set",
        "augment=[Solarize]",
    )
    assert (grid == (55, 100, 50)).all(axis=2).sum() == 3 * 128 * 128
    with pytest.raises(VisgraftError, match=r"End its name in \.png"):
        preview(tmp_path / "data", tmp_path / "g.txt")


def test_the_seed_decides_a_grid_of_boxes(tmp_path):
    draw_scenes(tmp_path / "data", 8)
    options = "--preset", "detr", "--image-size", "64", "--count", "4", "--seed"
    first, again, other = (preview(tmp_path / "data", tmp_path / "g.png", *options, seed) for seed in "112")
    assert np.array_equal(first, again) and not np.array_equal(first, other)
