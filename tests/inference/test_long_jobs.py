import itertools
import shutil
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from table_support import read_table
from training_support import COLOURS, Crash, draw_photos, train

import visgraft


@pytest.fixture(scope="module")
def model(photos, tmp_path_factory):
    return train(photos, tmp_path_factory.mktemp("run"), "epochs=8").folder


@pytest.fixture
def predictor(model):
    return visgraft.load(model, device="cpu", trust_code=True)


class Camera:
    """It knows its length, and fills one buffer for every frame."""

    def __init__(self, convert):
        self.buffer = np.zeros((16, 16, 3), np.uint8)
        self.frame, self.drawn = convert(self.buffer), 0

    def __len__(self):
        return 9

    def __iter__(self):
        for self.drawn, colour in enumerate(itertools.islice(itertools.cycle(COLOURS.values()), 9), 1):
            self.buffer[:] = colour
            yield self.frame


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, memoryview, lambda pixels: {"image": pixels}])
def test_a_stream_is_drawn_a_batch_at_a_time_and_each_frame_counts(predictor, convert):
    results = predictor.stream(camera := Camera(convert), batch_size=4)
    assert camera.drawn == 0
    first = next(results)
    assert camera.drawn == 4
    expected = [(f"image {at}", name) for at, name in enumerate([*COLOURS] * 3)]
    assert [(each.path, each.label) for each in (first, *results)] == expected
    assert predictor.probabilities(Camera(convert)).argmax(axis=1).tolist() == [0, 1, 2] * 3


@pytest.mark.parametrize("ending", ["gif", "tiff", "png", "webp"])
def test_each_frame_of_an_animation_gets_its_own_answer(predictor, tmp_path, ending):
    first, *rest = (Image.new("RGB", (16, 16), colour) for colour in COLOURS.values())
    first.save(path := tmp_path / f"clip.{ending}", save_all=True, append_images=rest)
    with Image.open(path) as clip:
        assert [each.label for each in predictor.stream(ImageSequence.Iterator(clip))] == list(COLOURS)


def test_a_stream_may_reuse_a_file_lose_one_and_fail(predictor, tmp_path):
    def frames():
        for colour in COLOURS.values():
            Image.new("RGB", (16, 16), colour).save(tmp_path / "frame.png")
            yield tmp_path / "frame.png"
        yield tmp_path / "gone.png"
        raise ConnectionError

    found = []
    with pytest.raises(ConnectionError):
        for each in predictor.stream(frames(), on_error="skip"):
            found.append((each.path, each.label))
    assert found == [(str(tmp_path / "frame.png"), name) for name in COLOURS]


def test_a_stream_outlasts_a_batch_of_damaged_frames(predictor, caplog):
    frames = [b"no", np.zeros((0, 3)), np.full((9, 9, 3), COLOURS["red"], np.uint8)]
    assert [each.path for each in predictor.stream(iter(frames), batch_size=2, on_error="skip")] == ["image 2"]
    assert "image 0" in caplog.text and "image 1" in caplog.text
    with pytest.raises(visgraft.VisgraftError, match="image 0"):
        predictor.predict(iter(frames))


def images_run(predictor, *arguments, crash_at=None, **options):
    """How many images a call of `write` gives to the model."""
    seen = []

    def count(_, inputs):
        if sum(seen) == crash_at:
            raise Crash
        seen.append(len(inputs[0]))

    with predictor.module.register_forward_pre_hook(count):
        if crash_at is None:
            predictor.write(*arguments, batch_size=4, **options)
        else:
            with pytest.raises(Crash):
                predictor.write(*arguments, batch_size=4, **options)
    return sum(seen)


@pytest.mark.parametrize(("name", "is_packed"), [("o.csv", False), ("o.json", False), ("o.csv", True)])
def test_an_interrupted_job_goes_on_where_it_stopped(predictor, photos, tmp_path, name, is_packed):
    images = shutil.make_archive(tmp_path / "photos", "zip", photos) if is_packed else photos
    assert images_run(predictor, images, tmp_path / "whole" / name) == 28
    images_run(predictor, images, out := tmp_path / "broken" / name, crash_at=12)
    (journal,) = out.parent.iterdir()
    assert not out.exists()
    journal.write_bytes(journal.read_bytes() + journal.read_bytes()[:50])  # As a kill may leave it.
    images_run(predictor, images, out, crash_at=8)
    assert images_run(predictor, images, out) == 8
    assert out.read_bytes() == (tmp_path / "whole" / name).read_bytes() and list(out.parent.iterdir()) == [out]


def test_what_has_changed_since_the_stop_is_predicted_anew(predictor, tmp_path):
    images, out = draw_photos(tmp_path / "images", 4), tmp_path / "o.csv"
    images_run(predictor, images, out, crash_at=8)
    shutil.copy(images / "red/0.png", images / "blue/0.png")
    shutil.copy(images / "red/0.png", images / "a.png")
    (images / "blue/2.png").unlink()
    assert images_run(predictor, images, out) == 6
    assert [(row["path"], row["label"]) for row in read_table(out)] == [
        (each.path, each.label) for each in predictor.predict(images)
    ]


@pytest.mark.parametrize("change", ["weights", "options", "pixels"])
def test_results_of_another_model_other_options_or_images_in_memory_are_not_taken_over(predictor, tmp_path, change):
    images = draw_photos(tmp_path / "images", 4) if change != "pixels" else np.zeros((12, 8, 8, 3), np.uint8)
    images_run(predictor, images, tmp_path / "o.csv", crash_at=8)
    predictor.module.fc.bias.data += change == "weights"
    assert images_run(predictor, images, tmp_path / "o.csv", top_k=1 + (change == "options")) == 12


def test_a_picture_that_is_now_of_another_photo_is_drawn_again(predictor, tmp_path, monkeypatch):
    images, why = draw_photos(tmp_path / "images", 2), tmp_path / "why"
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr("visgraft.inference.job.write_entries", lambda *_: (_ for _ in ()).throw(Crash))
        predictor.write(images, tmp_path / "o.csv", explain=why)
    shutil.rmtree(images / "blue")
    predictor.write(images, tmp_path / "o.csv", explain=why)
    predictor.write(images, tmp_path / "fresh.csv", explain=tmp_path / "fresh")
    assert all(path.read_bytes() == (why / path.name).read_bytes() for path in (tmp_path / "fresh").iterdir())


def test_every_file_without_a_result_is_accounted_for(predictor, photos, tmp_path, caplog):
    card, out = shutil.copytree(photos / "val/red", tmp_path / "card"), tmp_path / "o.csv"
    strays = [card / f"{number:02}.jpg" for number in range(12)] + [card / "clip.mp4"]
    for path in [*strays, card / ".DS_Store"]:
        path.write_bytes(b"\0\0\0\x18ftypmp42")
    predictor.write(card, out, on_error="skip")
    listed = read_table(tmp_path / "o.skipped.csv")
    assert len(read_table(out)) == 2 and [row["path"] for row in listed] == list(map(str, strays))
    assert listed[-1]["reason"] == "not an image file" and "left out 1 file that is no image" in caplog.text
    for path in strays:
        path.unlink()
    predictor.write(card, out)
    assert not (tmp_path / "o.skipped.csv").exists()


def test_files_that_are_no_images_are_named_in_an_archive_too(predictor, photos, tmp_path, caplog):
    with zipfile.ZipFile(tmp_path / "card.zip", "w") as archive:
        archive.write(photos / "val/red/0.png", "0.png")
        archive.writestr("raw/0.cr2", "II*")
    assert len(predictor.predict(tmp_path / "card.zip")) == 1 and "raw/0.cr2" in caplog.text
