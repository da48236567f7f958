"""Class maps from the outlines in COCO and YOLO data."""

import io
import pickle
from itertools import groupby

import numpy as np
import pytest
from archive_support import pack
from box_support import HEIGHT, IMAGE, WIDTH, coco, notes_of, write_files
from evaluation_support import open_for_evaluation
from PIL import Image, ImageOps
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO

from visgraft import open_dataset
from visgraft.core.errors import DataError
from visgraft.data.open import open_splits
from visgraft.data.screening import fingerprint, screen

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # From pycocotools' own decoder.

KINDS = (("ring", ""), ("disc", ""))
NO_BOX = [0, 0, 1, 1]


def corners(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def drawn(*patches, size=(HEIGHT, WIDTH)):
    """Each patch is a value and x1, y1, x2, y2. Later ones cover earlier ones."""
    class_map = np.zeros(size, np.int16)
    for value, left, top, right, bottom in patches:
        class_map[top:bottom, left:right] = value
    return class_map


def run_lengths(mask, compressed=False):
    if compressed:
        counts = coco_masks.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    else:
        counts = [len(list(run)) for _, run in groupby([False, *(mask.T.ravel() != 0)])]
        counts[0] -= 1
    return {"size": list(mask.shape), "counts": counts}


def outlined(root, *objects, kinds=KINDS, image=IMAGE, **image_fields):
    """An object is a category, a segmentation, and perhaps further fields."""
    boxes = [(0, kind, NO_BOX, {"segmentation": shape, **dict(*more)}) for kind, shape, *more in objects]
    return write_files(root, {"a.png": image, "a.json": coco(["a.png"], boxes, kinds, **image_fields)}) / "a.json"


def only_map(path, **options):
    data = open_dataset(path, task="segment", **options)
    (sample,) = data
    assert sample.class_map.dtype == np.int16 and sample.boxes is None
    np.testing.assert_array_equal(data.class_map(0), sample.class_map)
    return sample.class_map


def assert_as_pycocotools(path, data):
    truth = COCO(path)
    for index, image_id in enumerate(data.image_ids):
        expected = np.zeros((truth.imgs[image_id]["height"], truth.imgs[image_id]["width"]), np.int16)
        entries = truth.imgToAnns[image_id]

        def area(entry):
            shape = entry["segmentation"]
            parts = [[part] for part in shape] if isinstance(shape, list) else [shape]
            return sum(int(coco_masks.area(truth.annToRLE({**entry, "segmentation": part}))) for part in parts)

        for entry in sorted(entries, key=lambda entry: -area(entry)):
            value = -1 if entry.get("iscrowd") else data.classes.index(truth.cats[entry["category_id"]]["name"])
            expected[truth.annToMask(entry) > 0] = value
        np.testing.assert_array_equal(data.class_map(index), expected)


def test_the_public_sample_agrees_with_pycocotools(shared_data):
    data = open_dataset(shared_data / "coco", task="segment")
    assert (len(data.classes), data.classes[:2], data.category_ids[:2]) == (81, ["background", "person"], [None, 1])
    assert_as_pycocotools(shared_data / "coco/annotations/instances_val2017.json", data)


def test_random_shapes_agree_with_pycocotools(tmp_path):
    rng, names = np.random.default_rng(0), [f"{number}.png" for number in range(40)]

    def shape():
        if rng.random() < 0.6:
            counts = rng.integers(3, 9, rng.integers(1, 4))
            return [(rng.uniform(-0.3, 1.3, (n, 2)) * (WIDTH, HEIGHT)).round(1).ravel().tolist() for n in counts]
        mask = rng.random((HEIGHT // 4, WIDTH // 8)) < rng.choice([0.05, 0.5, 1])
        return run_lengths(mask.repeat(4, 0).repeat(8, 1), compressed=rng.random() < 0.5)

    objects = [
        (int(image), int(rng.integers(2)), NO_BOX, {"segmentation": shape(), "iscrowd": int(rng.random() < 0.2)})
        for image in rng.integers(0, 40, 100)
    ]
    write_files(tmp_path, dict.fromkeys(names, IMAGE) | {"a.json": coco(names, objects, KINDS)})
    assert_as_pycocotools(tmp_path / "a.json", pickle.loads(pickle.dumps(open_dataset(tmp_path, task="segment"))))


def test_smaller_objects_lie_on_top_and_what_has_no_outline_is_unlabelled(tmp_path):
    path = outlined(
        tmp_path,
        (1, [corners(4, 4, 8, 8)]),
        (1, [], {"bbox": [2, 2, 10, 10]}),
        (0, [corners(0, 0, 40, 30)]),
        (1, run_lengths(drawn((1, 30, 0, 80, 40))), {"iscrowd": 1}),
    )
    expected = drawn((-1, 30, 0, 80, 40), (1, 0, 0, 40, 30), (-1, 2, 2, 12, 12), (2, 4, 4, 8, 8))
    np.testing.assert_array_equal(only_map(path), expected)
    notes = notes_of(path, task="segment")
    assert "1 object with a box but no outline" in notes and "1 crowd, unlabelled in the masks (in a.png)" in notes


@pytest.mark.parametrize(
    ("shape", "further"),
    [
        (corners(8, 4, 40, 20), {}),
        ([[8, 4], [40, 4], [40, 20], [8, 20]], {}),
        ([[[8, 4], [40, 4], [40, 20], [8, 20]]], {}),
        ([list(map(str, corners(8, 4, 40, 20)))], {"bbox": []}),
        ([[1, 1, 30, 30], [], corners(8, 4, 40, 20)], {"bbox": None}),
        (run_lengths(drawn((1, 8, 4, 40, 20))), {"iscrowd": 1}),
    ],
    ids=["flat", "points", "parts of points", "text", "a line", "only crowds"],
)
def test_outlines_as_scripts_write_them(tmp_path, shape, further):
    np.testing.assert_array_equal(only_map(outlined(tmp_path, (1, shape, further))), drawn((2, 8, 4, 40, 20)))


def test_what_was_painted_in_cvat_is_no_crowd(tmp_path):
    painted = (1, run_lengths(drawn((1, 8, 4, 40, 20))), {"iscrowd": 1, "attributes": {"occluded": False}})
    found = only_map(outlined(tmp_path, painted, (0, [corners(50, 0, 60, 9)])))
    np.testing.assert_array_equal(found, drawn((2, 8, 4, 40, 20), (1, 50, 0, 60, 9)))


def test_an_outline_needs_no_box(tmp_path):
    document = coco(["a.png"], [(0, 0, NO_BOX, {"segmentation": [corners(8, 4, 40, 20)]})])
    del document["annotations"][0]["bbox"]
    write_files(tmp_path, {"a.png": IMAGE, "a.json": document})
    np.testing.assert_array_equal(only_map(tmp_path), drawn((1, 8, 4, 40, 20)))
    with pytest.raises(DataError, match=r'no "bbox".*--task segment'):
        open_dataset(tmp_path)


@pytest.mark.parametrize("name", ["background", "Background", "_background_"])
def test_a_category_for_the_background_is_class_0(tmp_path, name):
    path = outlined(tmp_path, (0, [corners(0, 0, 40, 30)]), (1, [corners(4, 4, 8, 8)]), kinds=(("a", ""), (name, "")))
    assert open_dataset(path, task="segment").classes == ["background", "a"]
    np.testing.assert_array_equal(only_map(path), drawn((1, 0, 0, 40, 30), (0, 4, 4, 8, 8)))


def test_a_model_gets_its_own_numbers(tmp_path):
    path = outlined(tmp_path, (1, [corners(8, 4, 40, 20)]))
    data = open_for_evaluation(path, ["Disc", "star", "_background_"], task="segment")
    np.testing.assert_array_equal(data[0].class_map, drawn((2, 0, 0, 80, 40), (0, 8, 4, 40, 20)))


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("told_by", ["stored size", "upright size", "runs", "nothing"])
def test_turned_photos(tmp_path, orientation, told_by):
    photo, exif = Image.fromarray(drawn((255, 8, 4, 40, 20)).astype(np.uint8)), Image.Exif()
    exif[0x0112] = orientation
    photo.save(file := io.BytesIO(), "PNG", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(file))) > 0
    shape, size = {
        "stored size": ([corners(8, 4, 40, 20)], (HEIGHT, WIDTH)),
        "upright size": (run_lengths(upright), upright.shape),
        "runs": (run_lengths(np.asarray(photo)), (0, 0)),
        "nothing": (run_lengths(upright), (0, 0)),
    }[told_by]
    path = outlined(tmp_path, (0, shape), image=file.getvalue(), height=size[0], width=size[1])
    np.testing.assert_array_equal(only_map(path), upright)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ([[1, 2, 3, 4, 5, 6, 7]], "not an x and a y"),
        ([[1, 2, 3, 4, 5, None]], "not an x and a y"),
        ([[1, 2, 3, 4, 5, 1e12]], "not an x and a y"),
        ([{"x": 1, "y": 2}], "not an x and a y"),
        ("mask.png", "neither a list of polygons nor run lengths"),
        ({"counts": [5, 5], "size": [40, 80]}, "runs of 10 pixels in all, and a size of 3,200"),
        ({"counts": [3300, -100], "size": [40, 80]}, "not COCO's run lengths"),
        ({"counts": "1o", "size": [40, 80]}, "not COCO's run lengths"),
        ({"counts": "o" * 99 + "0", "size": [40, 80]}, "not COCO's run lengths"),
        ({"counts": "1 2 é", "size": [40, 80]}, "not COCO's run lengths"),
        ({"counts": [0, 10**10], "size": [10**5, 10**5]}, "up to 250,000,000 pixels"),
        ({"counts": [0, 3200]}, "not a height and width"),
    ],
)
def test_a_bad_outline_is_named_and_does_not_keep_the_boxes_from_opening(tmp_path, shape, message):
    path = outlined(tmp_path, (0, [corners(0, 0, 9, 9)]), (0, shape))
    with pytest.raises(DataError, match=rf'a\.json, annotation 2: the "segmentation" .*{message}'):
        open_dataset(path, task="segment")
    assert len(open_dataset(path)[0].boxes) == 2


@pytest.mark.parametrize(
    ("shape", "fields", "message"),
    [
        ([corners(0, 0, 9, 9)], {"width": 160, "height": 80}, r"a\.png.* is 80 x 40 pixels.*states 160 x 80"),
        (run_lengths(np.ones((80, 40))), {}, r"a\.png.* is 80 x 40 pixels.*states 40 x 80"),
        ([corners(0, 0, 9e7, 9)], {}, r"a\.png.* edges of over 10,000,000 pixels"),
        ([corners(0, 0, 0.5, 1)], {}, "look normalised"),
        ([], {}, r"a\.json has no outline of any object.*leave --task out"),
    ],
)
def test_outlines_that_cannot_be_placed(tmp_path, shape, fields, message):
    with pytest.raises(DataError, match=message):
        screen(open_dataset(outlined(tmp_path, (0, shape), **fields), task="segment"))


def test_without_a_task_it_is_the_same_boxes_and_a_note(tmp_path):
    shapes = {"none": None, "box": [corners(0, 0, 9, 7)], "triangle": [[0, 0, 9, 1, 4, 7]]}
    paths = {name: outlined(tmp_path / name, (0, shape)) for name, shape in shapes.items()}
    assert len({fingerprint(open_dataset(path)) for path in paths.values()}) == 1
    assert ["--task segment" in notes_of(path) for path in paths.values()] == [False, False, True]
    assert "--task segment" not in notes_of(paths["triangle"], task="detect")


def test_the_fingerprint_covers_points_classes_and_crowds(tmp_path):
    square, other = [corners(0, 0, 9, 9)], (0, [corners(20, 20, 30, 30)])
    changes = [(0, square), (1, square), (0, [corners(0, 0, 9, 8)]), (0, square, {"iscrowd": 1})]
    prints = [fingerprint(open_dataset(outlined(tmp_path, each, other), task="segment")) for each in changes * 2]
    assert len(set(prints)) == 4 and prints[:4] == prints[4:]


def test_the_cache_keeps_boxes_and_outlines_apart(tmp_path, monkeypatch):
    path = outlined(tmp_path / "set", (0, [[0, 0, 9, 1, 4, 7]]), (1, run_lengths(drawn((1, 8, 4, 40, 20)))))
    expected = only_map(path)
    monkeypatch.setenv("VISGRAFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("visgraft.data.formats.coco.parsed._KEPT_FROM_BYTES", 0)
    for _ in range(2):
        assert "--task segment" in notes_of(path)
        np.testing.assert_array_equal(only_map(path), expected)
        monkeypatch.setattr("visgraft.data.formats.coco.dataset._read_json", None)


DISC, RING = "1 0.1 0.1 0.5 0.1 0.5 0.5 0.1 0.5\n", "0 0.75 0.5 0.25 0.5\n"
YOLO = {f"images/{name}.png": IMAGE for name in ("train/a", "train/b", "val/c", "test/d")}
YOLO |= {"labels/train/a.txt": DISC + RING, "labels/val/c.txt": DISC}
YOLO |= {"data.yaml": "train: images/train\nval: images/val\ntest: images/test\nnames: [ring, disc]"}


def test_yolo_polygons(tmp_path):
    root = write_files(tmp_path / "set", YOLO)
    for path in (root, root / "data.yaml", pack(root, "zip")):
        train, val = open_splits(path, task="segment")
        assert train.classes == open_dataset(path, "test", "segment").classes == ["background", "ring", "disc"]
        expected = [drawn((2, 8, 4, 40, 20), (-1, 50, 10, 70, 30)), drawn(), drawn((2, 8, 4, 40, 20))]
        np.testing.assert_array_equal([each.class_map for each in (*train, *val)], expected)
    assert open_dataset(root).task == "detect" and "--task segment" in notes_of(root)


def test_yolo_rows_without_names_count_a_models_classes_after_its_background(tmp_path):
    write_files(tmp_path, {"a.png": IMAGE, "a.txt": DISC})
    data = open_for_evaluation(tmp_path, ["background", "ring", "disc"], task="segment")
    np.testing.assert_array_equal(data[0].class_map, drawn((2, 8, 4, 40, 20)))


def test_a_yolo_polygon_along_the_edge_is_not_taken_for_keypoints(tmp_path):
    write_files(tmp_path, {"a.png": IMAGE, "a.txt": "0 0.5 0.5 0.75 0.5 1 0.5 1 1 0.5 1"})
    np.testing.assert_array_equal(only_map(tmp_path), drawn((1, 40, 20, 80, 40)))


@pytest.mark.parametrize("row", [RING, "0 0.5 0.5 0.2 0.2 0.5 0.5 2 0.45 0.5 1"])
def test_yolo_without_polygons_is_refused(tmp_path, row):
    write_files(tmp_path, {"a.png": IMAGE, "a.txt": row})
    with pytest.raises(DataError, match="no outline of any object"):
        open_dataset(tmp_path, task="segment")
    assert "--task segment" not in notes_of(tmp_path)
