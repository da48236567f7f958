"""Training, continuing, scoring and predicting from archives and shards."""

import pytest
from archive_support import pack, write_tar
from detection_support import draw_scenes, publish
from detection_support import train as train_detector
from shard_support import SHARDS, class_label, write_parquet
from training_support import COLOURS, assert_same_run, draw_photos, same_weights, train, train_until

import visgraft
from visgraft.data import check_data, pack_dataset


def parquet(photos):
    images = [{"bytes": path.read_bytes(), "path": path.name} for path in sorted(photos.glob("*/*"))]
    for shard, rows in enumerate((range(10), range(10, 21))):
        columns = {"image": [images[row] for row in rows], "label": [row // 7 for row in rows]}
        write_parquet(photos.parent / f"hub/train-{shard}.parquet", [], {"label": class_label(*COLOURS)}, **columns)
    return photos.parent / "hub"


def webdataset(photos):
    for shard, name in enumerate(COLOURS):
        members = {path.name: path.read_bytes() for path in sorted((photos / name).iterdir())}
        write_tar(photos.parent / f"part-{shard}.tar", members | {f"{number}.txt": name for number in range(7)})
    return photos.parent / "part-{0..2}.tar"


@pytest.mark.parametrize("store", [parquet, webdataset, "zip", "tar"])
def test_a_container_serves_every_command_as_its_folder_does(tmp_path, store, monkeypatch):
    photos = draw_photos(tmp_path / "photos", 7)
    data = pack(photos, store) if isinstance(store, str) else store(photos)
    monkeypatch.chdir(tmp_path)
    data = str(data.relative_to(tmp_path))
    train(photos, tmp_path / "loose")
    train(data, tmp_path / "whole")
    assert same_weights(tmp_path / "loose", tmp_path / "whole")
    train_until(4, data, tmp_path / "stopped", "checkpoint.every_steps=1")
    monkeypatch.chdir(photos)
    visgraft.train(config=tmp_path / "stopped/config.yaml", out=tmp_path / "stopped")
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")

    data, model = tmp_path / data, visgraft.load(tmp_path / "whole", trust_code=True)
    assert model.evaluate(data) == visgraft.load(tmp_path / "loose", trust_code=True).evaluate(photos)
    results = model.predict(data)
    assert [each.top for each in results] == [each.top for each in model.predict(photos)]
    assert len({each.path for each in results}) == 21
    check_data(data)
    pack_dataset(data, tmp_path / "packed")
    packed, loose = visgraft.open_dataset(tmp_path / "packed"), visgraft.open_dataset(photos)
    assert sorted(zip(packed.labels, map(packed.encoded, range(21)), strict=True)) == sorted(
        zip(loose.labels, map(loose.encoded, range(21)), strict=True)
    )


def test_a_detector_trains_on_a_zip_and_draws_on_stored_images(tmp_path):
    publish(tmp_path / "detr")
    archive = pack(draw_scenes(tmp_path / "scenes", 3).parent, "zip")
    model = visgraft.load(train_detector(archive, tmp_path / "detr", tmp_path / "run", "epochs=1").folder)
    model.write([archive, SHARDS / "masks.parquet"], tmp_path / "boxes.csv", draw=tmp_path / "drawn")
    names = {path.name for path in (tmp_path / "drawn").iterdir()}
    assert names == {"0.boxes.jpg", "1.boxes.jpg", "2.boxes.jpg", "1.boxes-2.jpg"}
