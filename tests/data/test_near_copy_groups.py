"""The held-out part keeps copies, near-copies and the shots of one object on one side, and nothing else."""

import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from leak_support import CHANGES, draw_scenes, draw_shots, on_both_sides, part, save, scene, sides
from PIL import Image, ImageDraw

import visgraft
from visgraft.data import check_data, division
from visgraft.data.division import divide
from visgraft.data.images.pixels import as_pixels
from visgraft.data.images.thumbnail import DECODED_SIDE, thumbnail
from visgraft.data.leaks.near_copies import near_copies
from visgraft.data.leaks.neighbours import components, firsts, nearest
from visgraft.data.leaks.sides import whole_groups
from visgraft.data.screening import examine
from visgraft.data.splits import held_out
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.tags import Tags
from visgraft.data.targets.values import Values
from visgraft.data.views import Subset


def one_by_one(data):
    return divide(visgraft.open_dataset(data), 0.2, version=1)[1].key_list()


@pytest.mark.parametrize("change", CHANGES)
def test_near_copies_stay_together_whatever_their_names(tmp_path, change):
    owners = draw_shots(tmp_path, CHANGES[change])
    assert not on_both_sides(tmp_path, owners.get)
    assert np.bincount(visgraft.open_dataset(tmp_path, "val").labels).tolist() == [9, 9]


def test_other_drawings_of_one_shape_are_no_sure_copies():
    rng, thumbnails = np.random.default_rng(0), []
    for x, y, radius, *colour in rng.integers([20, 20, 10, 0, 0, 0], [52, 52, 20, 150, 150, 150], (60, 6)).tolist():
        image = Image.new("RGB", (72, 72), "white")
        pen = ImageDraw.Draw(image)
        (pen.ellipse if len(thumbnails) % 2 else pen.rectangle)(
            (x - radius, y - radius, x + radius, y + radius), tuple(colour)
        )
        thumbnails.append(thumbnail(np.asarray(image)))
    thumbnails.append(thumbnail(np.asarray(image.resize((50, 50)))))
    groups = near_copies(np.array([np.frombuffer(each, np.uint8) for each in thumbnails]), None, sure=True)
    assert groups.tolist() == [*range(60), 59]


def test_a_rare_class_of_two_objects_is_validated_on_one_of_them(tmp_path):
    for number in range(100):
        save(scene(number), tmp_path / f"ok/{number}.png")
    for name, shot in enumerate(np.random.default_rng(0).permutation(40)):
        save(scene(200 + shot % 2), tmp_path / f"crack/{name}{'xy'[shot % 2]}.jpg", 50 + name)
    assert not on_both_sides(tmp_path, lambda key: key[-5] if key.startswith("crack") else key)
    assert np.bincount(visgraft.open_dataset(tmp_path, "val").labels)[0] == 20


@pytest.mark.parametrize("change", ["saved again", "mirrored"])
def test_copies_among_look_alikes_stay_together_under_any_names(tmp_path, change):
    rng, owners = np.random.default_rng(0), {}
    for number, names in enumerate(rng.permutation(160).reshape(80, 2)):
        shift = (1, 0, rng.uniform(-3, 3), 0, 1, rng.uniform(-3, 3))
        image = part(number, stamp=True).transform((96, 96), Image.Transform.AFFINE, shift, Image.Resampling.BILINEAR)
        keys = [f"{'ab'[number % 2]}/{name}.{ending}" for name, ending in zip(names, ("png", "jpg"), strict=True)]
        for key, shot in zip(keys, (image, CHANGES[change](image, 0)), strict=True):
            owners[key] = number
            save(shot, tmp_path / key)
    assert len(on_both_sides(tmp_path, owners.get)) <= 2


def test_long_clips_stay_whole(tmp_path):
    names = iter(np.random.default_rng(0).permutation(400))
    for clip in range(10):
        for frame in range(40):
            image = scene(clip, 128).crop((frame // 2, frame // 4, frame // 2 + 96, frame // 4 + 96))
            save(image, tmp_path / "ab"[clip % 2] / f"{next(names)}{'qrstuvwxyz'[clip]}.jpg")
    assert not on_both_sides(tmp_path, lambda key: key[-5]) and len(sides(tmp_path)[1]) == 80


@pytest.mark.parametrize("jitter", [0, 2])
def test_look_alikes_on_a_production_line_are_divided_one_by_one(tmp_path, jitter):
    for number in range(120):
        save(part(number, jitter), tmp_path / ("ok", "speck")[number % 2] / f"line{number % 12}_{number}.jpg")
    assert sides(tmp_path)[1] == one_by_one(tmp_path)


def test_unrelated_pictures_are_divided_one_by_one_even_under_numbered_names(tmp_path):
    for number in range(90):
        save(scene(number), tmp_path / "ab"[number % 2] / f"part{number // 6}_{number % 6}.png")
    assert sides(tmp_path)[1] == one_by_one(tmp_path)


@pytest.mark.parametrize(
    "name", ["clip{:02}_frame{:03}.jpg", "{:05}_{:05}.jpg", "img{}_jpg.rf.{}f3a9.jpg", "object{}/{}.jpg"]
)
def test_names_bind_shots_that_the_pixels_alone_would_not(tmp_path, name):
    rng = np.random.default_rng(0)
    for number in range(30):
        colour = Image.new("RGB", (96, 96), tuple(rng.integers(0, 256, 3).tolist()))
        for shot in range(3):
            image = Image.blend(colour, scene(3 * number + shot), 0.2)
            save(image, tmp_path / "ab"[number % 2] / name.format(number if "/" in name else number // 2, shot))
    assert not on_both_sides(tmp_path, lambda key: (key[0], re.search(r"\d+", key)[0]))


def test_names_bind_the_two_shots_of_each_part_on_a_line(tmp_path):
    for number in range(40):
        image = np.asarray(part(number, stamp=True))
        for shot, light in zip("ab", (1, 0.99), strict=True):
            save(
                Image.fromarray((image * light).astype(np.uint8)), tmp_path / "xy"[number % 2] / f"p{number}_{shot}.png"
            )
    assert not on_both_sides(tmp_path, lambda key: key[:-6]) and len(sides(tmp_path)[1]) == 16


def test_the_part_ignores_order_workers_and_the_cache_and_a_new_copy_moves_little(tmp_path, monkeypatch):
    draw_shots(data := tmp_path / "data", CHANGES["shifted"], 10)
    train, val = sides(draw_scenes(data, range(100, 160)))
    monkeypatch.setenv("VISGRAFT_CACHE", str(tmp_path / "cache"))
    shuffled = Subset(visgraft.open_dataset(data), np.random.default_rng(0).permutation(90))
    assert sorted(divide(shuffled, 0.2, found=examine(shuffled, 3))[1].key_list()) == val
    for key in (val[0], val[-1], train[0], train[-1]):
        copy = shutil.copy(data / key, data / key.replace(".", " (1)."))
        assert len(set(sides(data)[1]) ^ set(val)) <= 5
        copy.unlink()


def test_the_groups_of_a_large_set_are_found_once_until_it_changes(tmp_path, monkeypatch):
    draw_shots(tmp_path, CHANGES["resized"], 10)
    expected, calls, find = sides(tmp_path), [], division.find_groups
    monkeypatch.setattr(division, "_REMEMBERED_FROM", 0)
    monkeypatch.setattr(division, "find_groups", lambda *each: calls.append(1) or find(*each))
    assert sides(tmp_path) == expected and len(calls) == 1
    save(scene(99), tmp_path / expected[0][0])
    sides(tmp_path)
    assert len(calls) == 2


def test_nothing_but_copies_is_divided_all_the_same_and_said(tmp_path, caplog):
    for number in range(10):
        save(scene(number % 2), tmp_path / "ab"[number % 2] / f"{number}.png")
    assert sides(tmp_path)[1] == one_by_one(tmp_path) and "copies are on both sides" in caplog.text


def test_the_check_says_what_training_would(tmp_path):
    draw_shots(tmp_path, CHANGES["resized"], 10)
    assert "30 images in 10 groups" in check_data(tmp_path).notes[0]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_reduced_jpeg_has_the_thumbnail_of_its_full_size(tmp_path, orientation):
    (exif := Image.Exif())[0x112] = orientation
    scene(1).resize((233, 305)).save(tmp_path / "a.jpg", exif=exif, quality=95)
    encoded = (tmp_path / "a.jpg").read_bytes()
    small, full = thumbnail(as_pixels(encoded, "", DECODED_SIDE), encoded), thumbnail(as_pixels(encoded, ""))
    assert np.abs(np.array(list(small)) - list(full)).mean() < 1.2


def test_thumbnails_follow_the_pixel_rules_through_the_cache(tmp_path):
    save(Image.new("RGBA", (20, 20)), tmp_path / "a/clear.png")
    opened = [
        visgraft.open_dataset(tmp_path, pixel_rules=visgraft.data.PixelRules(ground=each)) for each in (0, 255, 0)
    ]
    assert [examine(each).thumbnails.max() for each in opened] == [0, 255, 0]


@given(st.lists(st.tuples(st.integers(0, 25), st.integers(0, 3)), min_size=2, max_size=80), st.randoms(), st.data())
def test_groups_stay_whole_in_any_order_and_every_class_trains(rows, random, data):
    kind = data.draw(st.sampled_from(["classes", "tags", "values"]))

    def chosen(order):
        keys, (groups, labels) = [f"{each}.jpg" for each in order], np.array([rows[each] for each in order]).T
        truth = ClassLabels(labels, "abcd") if kind == "classes" else Tags(np.ones_like(labels), labels, "abcd")
        truth = Values(labels, "v") if kind == "values" else truth
        held = whole_groups(truth.held_out(keys, 0.2), firsts(groups), keys, truth)
        assert not set(groups[held]) & set(groups[~held]) and not held.all()
        assert kind == "values" or set(labels[~held]) == set(labels)
        return {key for key, is_held in zip(keys, held, strict=True) if is_held}

    assert chosen(range(len(rows))) == chosen(random.sample(range(len(rows)), len(rows)))


@given(st.lists(st.integers(1, 5), min_size=30, max_size=60))
def test_each_class_gets_its_share_to_within_a_group(sizes):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    keys, labels = [f"{number}.jpg" for number in range(len(groups))], groups % 3
    held = whole_groups(held_out(keys, labels), firsts(groups), keys, ClassLabels(labels, "abc"))
    assert all(
        (count := held[labels == each].sum()) > 0 and abs(count - 0.2 * (labels == each).sum()) < 5 for each in range(3)
    )


@given(st.lists(st.tuples(st.integers(0, 14), st.integers(0, 14)), max_size=20))
def test_components_are_those_of_a_plain_search(links):
    expected = list(range(15))
    for pair in links:
        low, high = sorted(expected[each] for each in pair)
        expected = [low if each == high else each for each in expected]
    assert components(15, *np.array(links, int).reshape(-1, 2).T).tolist() == expected


def test_the_search_among_many_finds_nearly_every_close_pair():
    rng = np.random.default_rng(0)
    vectors = np.tile(rng.normal(0, 150, (3000, 36)), (2, 1)) + rng.normal(0, 15, (6000, 36))
    found, _ = nearest(np.rint(vectors).astype(np.float32), 2)
    assert (found[:3000, 0] == np.arange(3000, 6000)).mean() > 0.98 and (found[:, 0] != found[:, 1]).all()


def test_the_shots_of_a_traffic_sign_stay_together(shared_data):
    assert not on_both_sides(shared_data / "signs/train", lambda key: key.partition("_")[0])
