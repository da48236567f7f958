"""From the values of masks to classes."""

import numpy as np
import pytest
from evaluation_support import open_for_evaluation
from mask_support import SIZE, class_map, encoded, expected, make_pairs, maps_of, photo, save, with_palette
from PIL import Image, ImageOps

from visgraft import open_dataset
from visgraft.core.errors import ConfigError, DataError
from visgraft.data.check import check_data
from visgraft.data.open import open_splits
from visgraft.data.pack.write import pack_dataset
from visgraft.data.screening import fingerprint, screen

COLOURS = [(0, 0, 0), (0, 128, 0), (128, 0, 0)]
NAMES = ["soil", "crop", "broad weed"]


def drawn(values, dtype=np.uint8):
    return lambda number: np.array(values, dtype)[class_map(number, len(values))]


def disc(number, scale=1):
    rows, columns = np.indices((SIZE[0] * scale, SIZE[1] * scale)) + 0.5
    return (np.hypot(rows / scale - 12, columns / scale - 10 - number) < 8).astype(np.uint8) * 255


@pytest.mark.parametrize(
    ("mask", "classes", "numbers"),
    [
        (drawn([1, 2, 3]), "1 2 3", (0, 1, 2)),
        (drawn([0, 200, 100]), "0 100 200", (0, 2, 1)),
        (drawn([0, 1, 255]), "0 1", (0, 1, -1)),
        (drawn([0, 128, 255]), "0 128", (0, 1, -1)),
        (drawn([0, 255]), "0 255", (0, 1)),
        (drawn([0, 1], bool), "0 1", (0, 1)),
        (drawn([0, 255, 1000], np.uint16), "0 255 1000", (0, 1, 2)),
        (drawn([0, 65535], np.uint16), "0 65535", (0, 1)),
        (drawn([(0, 0, 0), (1, 1, 1), (2, 2, 2)]), "0 1 2", (0, 1, 2)),
        (drawn(COLOURS), "#000000 #008000 #800000", (0, 1, 2)),
        (drawn([(0, 0, 0), (128, 0, 0), (224, 224, 192)]), "#000000 #800000", (0, 1, -1)),
        (drawn([(9, 9, 9, 0), (0, 128, 0, 255), (128, 0, 0, 255)]), "#000000 #008000 #800000", (0, 1, 2)),
        (drawn([(0, 0, 0, 0), (0, 0, 0, 255)]), "0 255", (0, 1)),
        (lambda number: with_palette(class_map(number), COLOURS[::-1]), "0 1 2", (0, 1, 2)),
        (lambda number: with_palette(class_map(number), photo(number)[:8].reshape(-1, 3)), "0 1 2", (0, 1, 2)),
        (lambda number: drawn([0, 1], bool)(1) if number == 1 else drawn([0, 255])(number), "0 255", (0, 1)),
    ],
)
def test_kinds_of_mask(tmp_path, mask, classes, numbers):
    data = open_dataset(make_pairs(tmp_path, mask=mask))
    assert (data.classes, maps_of(data)) == (classes.split(), expected(classes=numbers))
    assert data[0].class_map.dtype == np.int16


def test_palettes_that_were_made_for_each_file_are_read_by_colour(tmp_path):
    def mask(number):
        return with_palette((class_map(number) + number) % 3, np.roll(COLOURS, number, axis=0))

    assert maps_of(open_dataset(make_pairs(tmp_path, mask=mask))) == expected()


def test_floats_and_negative_values(tmp_path):
    data = open_dataset(make_pairs(tmp_path, masks="masks/{}.tif", mask=drawn([0, 1, -1], np.float32)))
    assert maps_of(data) == expected(classes=(0, 1, -1))
    with pytest.raises(DataError, match=r"1\.tif has fractions"):
        open_dataset(make_pairs(tmp_path, masks="masks/{}.tif", mask=drawn([0, 0.5], np.float32)))


@pytest.mark.parametrize(
    ("file", "text", "values"),
    [
        ("classes.txt", "soil\ncrop\nbroad weed\n", (0, 1, 2)),
        ("classes.txt", "\ufeffsoil\r\n\r\ncrop\r\nbroad weed", (1, 2, 3)),
        ("codes.txt", "soil\ncrop\nbroad weed\n", (0, 128, 255)),
        ("classes.txt", "soil, crop, broad weed\n", (0, 1, 2)),
        ("class_names.txt", "__ignore__\nsoil\ncrop\nbroad weed\n", (0, 1, 2)),
        ("labels.txt", "0 soil\n5 crop\n9 broad weed\n", (0, 5, 9)),
        ("labels.txt", "soil 0\ncrop 5\nbroad weed 9\n", (0, 5, 9)),
        ("_classes.csv", "Pixel Value, Class\n0, soil\n1, crop\n2, broad weed", (0, 1, 2)),
        ("Classes.CSV", "My field, 2024;;\n;;\nName;Pixels;ID\nsoil;900;0\ncrop;80;7\nbroad weed;7;255\n", (0, 7, 255)),
        ("labelmap.txt", "# label:color_rgb:parts\nsoil:0,0,0::\ncrop:0,128,0::\nbroad weed:128,0,0::", COLOURS),
        ("labelmap.txt", "soil:0,0,0::\ncrop:0,128,0::\nbroad weed:128,0,0::", (0, 1, 2)),
        ("class_dict.csv", "name,b,g,r\nsoil,0,0,0\ncrop,0,128,0\nbroad weed,0,0,128\n", COLOURS),
        ("label_colors.txt", "0 0 0\tsoil\n0 128 0\t\tcrop\n128 0 0 broad weed\n", COLOURS),
        ("classes.csv", 'soil,"(0, 0, 0)"\ncrop,"(0, 128, 0)"\nbroad weed,"(128, 0, 0)"\n', COLOURS),
        ("id2label.json", '{"0": "soil", "1": "crop", "2": "broad weed"}', (0, 1, 2)),
        ("classes.json", '{"soil": [0, 0, 0], "crop": "#008000", "broad weed": [128, 0, 0]}', COLOURS),
        ("labels.json", '[{"id": 1, "name": "soil"}, {"id": 2, "name": "crop"}, {"id": 4, "name": "broad weed"}]',
         (1, 2, 4)),
    ],
)  # fmt: skip
def test_class_lists(tmp_path, file, text, values):
    save(make_pairs(tmp_path, mask=drawn(values)) / file, text)
    data = open_dataset(tmp_path)
    assert (data.classes, maps_of(data), data.notes) == (NAMES, expected(), [])


def test_a_list_that_does_not_fit_is_named(tmp_path):
    save(make_pairs(tmp_path) / "classes.txt", "crop\nweed\n")
    with pytest.raises(DataError, match=r"classes\.txt has 2 names.*`background`.*`void`"):
        open_dataset(tmp_path)
    assert maps_of(open_dataset(tmp_path, unlabelled=2)) == expected(classes=(0, 1, -1))
    save(tmp_path / "classes.txt", "value,name\nn/a,soil\n1,crop\n2,weed\n")
    with pytest.raises(DataError, match=r"line 2 of .*classes\.txt is not a class"):
        open_dataset(tmp_path)
    save(tmp_path / "classes.txt", "0,soil\n1,crop\n")
    with pytest.raises(DataError, match=r"1\.png has 2, which .*classes\.txt does not list"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("unlabelled", [None, "Void", 1, [1, 9]])
def test_void_in_a_list_is_unlabelled(tmp_path, unlabelled):
    save(make_pairs(tmp_path) / "classes.txt", "soil\nVoid\ncrop\n")
    data = open_dataset(tmp_path, unlabelled=unlabelled)
    assert (data.classes, maps_of(data)) == (["soil", "crop"], expected(classes=(0, -1, 1)))


@pytest.mark.parametrize("unlabelled", ["#008000", "0,128,0", (0, 128, 0), [[0, 128, 0]], "CROP"])
def test_a_colour_may_be_unlabelled(tmp_path, unlabelled):
    save(make_pairs(tmp_path, mask=drawn(COLOURS)) / "classes.csv", "soil,0,0,0\ncrop,0,128,0\nweed,128,0,0")
    assert maps_of(open_dataset(tmp_path, unlabelled=unlabelled)) == expected(classes=(0, -1, 1))


def test_the_option_is_checked_and_can_clear_the_defaults(tmp_path):
    make_pairs(tmp_path, mask=drawn([0, 128, 255]))
    assert "data.unlabelled=none" in open_dataset(tmp_path).notes[0]
    assert maps_of(open_dataset(tmp_path, unlabelled="none")) == expected()
    with pytest.raises(ConfigError, match="'sky', which the masks"):
        open_dataset(tmp_path, unlabelled="sky")
    with pytest.raises(ConfigError, match="is not read as masks"):
        open_dataset(tmp_path, format="folder", unlabelled=0)


@pytest.mark.parametrize(
    ("known", "values", "numbers"),
    [
        ("0 3 7", (0, 7), (0, 2)),
        ("0 3 7", (0, 255), (0, -1)),
        ("0 128 255", (0, 255), (0, 2)),
        ("0 1", (0, 255), (0, 1)),
        ("0 255", (0, 1), (0, 1)),
        ("background crack", (0, 255), (0, 1)),
        ("#000000 #008000 #ffffff", ((0, 0, 0), (255, 255, 255)), (0, 2)),
    ],
)
def test_a_second_folder_takes_the_numbers_of_the_model(tmp_path, known, values, numbers):
    data = open_for_evaluation(make_pairs(tmp_path, mask=drawn(values)), known.split(), task="segment")
    assert maps_of(data) == expected(classes=numbers)


def test_values_that_a_model_does_not_know_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"lacks: '2'.*--unlabelled"):
        open_for_evaluation(make_pairs(tmp_path), ["0", "1"], task="segment")
    with pytest.raises(DataError, match="Put the class list beside them"):
        open_for_evaluation(tmp_path, NAMES, task="segment")


def test_splits_agree_though_one_lacks_values(tmp_path):
    make_pairs(tmp_path, (1, 2), "train/images/{}.jpg", "train/masks/{}.png", drawn([0, 3, 7]))
    make_pairs(tmp_path, (3, 4), "val/images/{}.jpg", "val/masks/{}.png", drawn([7, 255]))
    save(tmp_path / "classes.csv", "0,a\n3,b\n7,c")
    for train, val in (open_splits(tmp_path), open_splits(tmp_path / "train", tmp_path / "val")):
        assert (train.classes, maps_of(val)) == (["a", "b", "c"], expected((3, 4), (2, -1)))


@pytest.mark.parametrize("kind", ["jpeg", "jpeg as png", "antialiased"])
def test_black_and_white_is_read_through_blur(tmp_path, kind):
    make_pairs(tmp_path, masks="")
    for number in (1, 2, 3):
        mask = Image.fromarray(disc(number, 8)).reduce(8) if kind == "antialiased" else Image.fromarray(disc(number))
        path = save(tmp_path / f"masks/{number}.{'png' if kind == 'antialiased' else 'jpg'}", mask.convert("RGB"))
        if kind == "jpeg as png":
            with Image.open(path) as lossy:
                lossy.save(path.with_suffix(".png"))
            path.unlink()
    data = open_dataset(tmp_path)
    assert data.classes == ["0", "255"]
    for number, found in maps_of(data).items():
        assert (np.array(found) != disc(number) // 255).sum() <= 4 * (kind == "antialiased")


@pytest.mark.parametrize(
    ("ending", "mask"),
    [
        ("jpg", class_map),
        ("jpg", drawn([0, 128, 255])),
        ("jpg", drawn([0, 5, 255])),
        ("jpg", drawn(COLOURS)),
        ("png", photo),
        ("png", lambda number: photo(number)[..., 1]),
        ("png", lambda number: Image.fromarray(drawn(COLOURS)(number)).rotate(9, Image.Resampling.BILINEAR)),
    ],
)
def test_mixed_classes_are_named(tmp_path, ending, mask):
    with pytest.raises(DataError, match=rf"1\.{ending} has \d+ different values.*nearest neighbour"):
        open_dataset(make_pairs(tmp_path, masks=f"masks/{{}}.{ending}", mask=mask))


def test_each_bad_mask_is_named_and_can_be_skipped(tmp_path):
    make_pairs(tmp_path, range(1, 9))
    save(tmp_path / "masks/4.png", class_map(4)[:12, :16])
    save(tmp_path / "masks/5.png", photo(5)[..., 1])
    save(tmp_path / "masks/6.png", "cut short")
    save(tmp_path / "masks/7.png", drawn(COLOURS)(7))
    (tmp_path / "masks/8.png").unlink()
    causes = [
        "4.png is 16 x 12 pixels",
        "5.png has 2",
        "6.png: it is damaged",
        "7.png is not of the",
        "8.jpg has no mask",
    ]
    report = check_data(tmp_path)
    assert [cause in each.reason for cause, each in zip(causes, report.damaged, strict=True)] == [True] * 5
    sound, _ = screen(open_dataset(tmp_path), "skip")
    assert (sound.classes, maps_of(sound)) == (["0", "1", "2"], expected())


@pytest.mark.parametrize("drawn_on", ["upright", "stored", "stored, with the tag"])
def test_a_photo_that_is_stored_on_its_side(tmp_path, drawn_on):
    (exif := Image.Exif())[0x0112] = 6
    for number in (1, 2, 3):
        save(tmp_path / f"images/{number}.jpg", np.rot90(photo(number)), exif=exif)
        mask = class_map(number) if drawn_on == "upright" else np.rot90(class_map(number))
        save(tmp_path / f"masks/{number}.png", mask, **({"exif": exif} if "tag" in drawn_on else {}))
    with Image.open(tmp_path / "images/1.jpg") as image:
        assert ImageOps.exif_transpose(image).size[::-1] == SIZE
    assert maps_of(open_dataset(tmp_path)) == expected()


def test_numbered_objects_are_no_classes(tmp_path):
    def mask(number):
        values = np.zeros(SIZE, np.uint8)
        values[4:9, : 4 * number] = np.arange(4 * number) // 4 + 1
        return values

    with pytest.raises(DataError, match=r"number objects.*masks:binary"):
        open_dataset(make_pairs(tmp_path, range(1, 9), mask=mask))
    assert maps_of(open_dataset(tmp_path, format="masks:binary"))[5] == (mask(5) > 0).tolist()
    assert len(open_dataset(tmp_path, format="masks:classes").classes) == 9


def test_a_changed_mask_changes_the_fingerprint(tmp_path):
    before = fingerprint(data := open_dataset(make_pairs(tmp_path)))
    assert fingerprint(open_dataset(tmp_path)) == before
    (tmp_path / "masks/2.png").write_bytes(encoded(class_map(3)))
    assert fingerprint(open_dataset(tmp_path)) != before
    with pytest.raises(DataError, match=r"2\.png has changed"):
        data[1]


def test_a_pack_keeps_the_maps(tmp_path):
    pack_dataset(make_pairs(tmp_path / "set"), tmp_path / "pack", unlabelled=1)
    assert maps_of(open_dataset(tmp_path / "pack")) == expected(classes=(0, -1, 1))
    assert maps_of(open_dataset(tmp_path / "pack", unlabelled=0)) == expected(classes=(-1, -1, 0))


@pytest.mark.parametrize("seed", range(6))
def test_any_values_come_back(tmp_path, seed):
    rng = np.random.default_rng(seed)
    values, side = rng.choice(255, rng.integers(2, 40), replace=False).astype(np.uint8), rng.choice([4, 8])
    masks = {n: rng.choice(values, np.array(SIZE) // side).repeat(side, 0).repeat(side, 1) for n in (1, 2, 3)}
    data = open_dataset(make_pairs(tmp_path, mask=masks.get))
    assert {n: np.array(data.classes, int)[found].tolist() for n, found in maps_of(data).items()} == {
        n: mask.tolist() for n, mask in masks.items()
    }


def _binary(number):
    return (class_map(number) == 1).astype(np.uint8)


@pytest.mark.parametrize(
    "mask",
    [
        lambda number: _binary(number) * (255 if number % 2 else 1),
        lambda number: np.where(np.eye(24, 32) * _binary(number) * (number == 2), 254, _binary(number) * 255).astype(
            "u1"
        ),
    ],
    ids=["two tools", "stray"],
)
def test_other_values_for_the_one_object_do_not_make_255_unlabelled(mask, tmp_path):
    dataset = open_dataset(make_pairs(tmp_path, range(1, 6), mask=mask))
    assert maps_of(dataset) == {number: _binary(number).tolist() for number in range(1, 6)}
    assert "read as 255" in dataset.notes[0]
    assert (open_dataset(tmp_path, unlabelled=255)[0].class_map == -1).any()


def test_palettes_that_number_the_same_colours_otherwise_are_read_by_colour(tmp_path):
    colours = np.array([(0, 0, 0), (0, 0, 200), (200, 0, 0), (9, 99, 9)])

    def mask(number):
        order = np.array([0, 2, 1, 3] if number % 2 else [0, 1, 2, 3], np.uint8)
        return with_palette(order[class_map(number)], colours[order])

    dataset = open_dataset(make_pairs(tmp_path, mask=mask))
    assert maps_of(dataset) == {number: class_map(number).tolist() for number in (1, 2, 3)}
