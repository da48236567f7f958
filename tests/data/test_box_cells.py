"""Tables whose boxes and classes are told by the content of their cells."""

import csv
import io

import pytest
from box_support import IMAGE, boxes_in, notes_of, write_files
from hypothesis import given
from hypothesis import strategies as st

import visgraft
from visgraft.core.errors import DataError
from visgraft.data.formats.delimited.box_cells import boxes_in as boxes_in_cell

DISC, RING, OTHER = (8, 4, 40, 20), (50, 10, 70, 30), (2, 6, 30, 36)
EXPECTED = {"a.png": [("disc", *DISC), ("ring", *RING)], "b.png": [("ring", *OTHER)]}
ONE_EACH = {"a.png": [("disc", *RING)], "b.png": [("ring", *OTHER)]}
LISTED = [list(DISC), list(RING)], [list(OTHER)]


def table(root, header, *rows, name="boxes.csv", **more):
    csv.writer(text := io.StringIO()).writerows([header.split(","), *rows])
    return write_files(root, {"a.png": IMAGE, "b.png": IMAGE, name: text.getvalue()} | more)


def ring_of(x1, y1, x2, y2):
    return [(x1, y1), (x2, y1), (x2, y2), (x1, y2), (x1, y1)]


def wkt(*box):
    return f"POLYGON (({', '.join(f'{x} {y}' for x, y in ring_of(*box))}))"


@pytest.mark.parametrize("header", ["image,boxes,labels", "image,shapes,kind"])
@pytest.mark.parametrize(
    "classes",
    [
        (["disc", "ring"], ["ring"]),
        ('["disc","ring"]', "ring"),
        ("['disc' 'ring']", "['ring']"),
        ("disc;ring", "ring"),
        ("disc | ring", "ring"),
        ("disc, ring", "ring"),
        ("disc ring", "ring"),
    ],
)
def test_a_list_of_classes_is_dealt_out(tmp_path, header, classes):
    assert boxes_in(table(tmp_path, header, *zip(EXPECTED, LISTED, classes, strict=True))) == EXPECTED


def test_lists_of_numbers_and_marks_are_dealt_out(tmp_path):
    rows = ("a.png", LISTED[0], [0, 1], [0, 1]), ("b.png", LISTED[1], [1], [0])
    root = table(tmp_path, "image,bboxes,category,iscrowd", *rows, **{"classes.txt": "disc\nring"})
    assert boxes_in(root) == EXPECTED | {"a.png": [("disc", *DISC)]}


@pytest.mark.parametrize("names", [("red car", "blue bus"), ("maillot, tank suit", "cat")])
def test_one_class_of_several_words_holds_for_all_boxes(tmp_path, names):
    root = table(tmp_path, "image,boxes,label", *((key, LISTED[0], n) for key, n in zip(EXPECTED, names, strict=True)))
    assert visgraft.open_dataset(root).classes == sorted(names)


@pytest.mark.parametrize("classes", [["disc"], "disc;ring;dot"])
def test_a_list_of_another_length_is_refused(tmp_path, classes):
    with pytest.raises(DataError, match=r"line 2 .* has 2 boxes, and \d classes"):
        boxes_in(table(tmp_path, "image,boxes,labels", ("a.png", LISTED[0], classes)))


@pytest.mark.parametrize(
    "cell",
    [
        lambda boxes: " ".join(" ".join(map(str, box)) for box in boxes),
        lambda boxes: " ".join(" ".join(map(str, (*box[1:], box[0]))) for box in boxes),
        lambda boxes: [{"bbox": list(box[1:]), "label": box[0]} for box in boxes],
        lambda boxes: {"bbox": [list(box[1:]) for box in boxes], "category": [box[0] for box in boxes]},
    ],
)
def test_classes_in_the_cell_of_the_boxes(tmp_path, cell):
    rows = ((key, cell(boxes)) for key, boxes in EXPECTED.items())
    assert boxes_in(table(tmp_path, "ImageId,PredictionString", *rows)) == EXPECTED


@pytest.mark.parametrize("cell", [lambda *box: box, ring_of, lambda *box: ring_of(*box)[:4], wkt])
@pytest.mark.parametrize("expected", [EXPECTED, ONE_EACH])
def test_boxes_under_an_unknown_name(tmp_path, cell, expected):
    rows = ((key, box[0], cell(*box[1:])) for key, boxes in expected.items() for box in boxes)
    assert boxes_in(table(tmp_path, "image_id,class,where", *rows)) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ([1, 0, 1, 1], [0, 0, 1, 1]),
        ([0.1, 0.2, 0.3, 0.4], [0.7, 0.1, 0.1, 0.1]),
        ((200, 30, 90, 255), (10, 20, 130, 255)),
        ([(8, 4), (20, 9), (31, 5)], [(7, 3), (22, 8), (30, 6)]),
        ("2020-01-02 10", "2020-03-04 11"),
    ],
)
def test_other_numbers_beside_a_class_are_no_boxes(tmp_path, cells):
    root = table(tmp_path, "image,label,more", *zip(EXPECTED, ("disc", "ring"), cells, strict=True))
    assert visgraft.open_dataset(root).task == "classify"


def test_four_columns_of_unknown_names_need_their_order(tmp_path):
    root = table(tmp_path, "image,label,p,q,r,s", *((key, *boxes[0]) for key, boxes in ONE_EACH.items()))
    with pytest.raises(DataError, match="--format boxes:xyxy"):
        visgraft.open_dataset(root)
    assert boxes_in(root, format="boxes:xyxy") == ONE_EACH
    assert visgraft.open_dataset(root, format="table").task == "classify"


def test_a_class_in_an_object_of_one_field(tmp_path):
    def via(more):
        rows = [
            (key, {"name": "rect", "x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1}, {"shape": name} | more)
            for key, boxes in EXPECTED.items()
            for name, x1, y1, x2, y2 in boxes
        ]
        return table(tmp_path, "filename,region_shape_attributes,region_attributes", *rows)

    assert boxes_in(via({})) == EXPECTED
    with pytest.raises(DataError, match=r"line 2 .* as the class of one box"):
        boxes_in(via({"blurred": "no"}), label_column="region_attributes")


def numbered(root, first, names, file="classes.txt"):
    rows = [(key, first + (box[0] == "ring"), *box[1:]) for key, boxes in EXPECTED.items() for box in boxes]
    return table(root, "image,class_id,xmin,ymin,xmax,ymax", *rows, name="gt.txt", **{file: names})


@pytest.mark.parametrize(
    ("first", "names", "file"),
    [
        (0, "disc\nring\ndot", "classes.txt"),
        (1, "disc\nring", "set.names"),
        (1, "__background__\ndisc\nring", "classes.txt"),
        (1, "1 disc\n2 ring\n3 dot", "classes.txt"),
        (1, "1,disc\n2,ring\n3,dot", "metadata/classes.csv"),
    ],
)
def test_class_numbers_get_their_names(tmp_path, first, names, file):
    assert boxes_in(numbered(tmp_path, first, names, file)) == EXPECTED
    assert not notes_of(tmp_path)


def test_numbers_that_may_start_at_0_or_1_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"1 may be 'ring' or 'disc'.*boxes:from-1"):
        boxes_in(numbered(tmp_path, 1, "disc\nring\ndot"))
    assert boxes_in(tmp_path, format="boxes:from-1") == EXPECTED
    assert visgraft.open_dataset(tmp_path, format="boxes:from-0").classes == ["dot", "ring"]


def test_the_training_table_tells_where_the_numbers_of_the_others_start(tmp_path):
    header = "image,class_id,xmin,ymin,xmax,ymax"
    table(tmp_path, header, ("a.png", 0, *DISC), ("a.png", 1, *RING), name="train.csv")
    table(tmp_path, header, ("b.png", 1, *OTHER), name="val.csv", **{"classes.txt": "disc\nring"})
    assert boxes_in(tmp_path, "val") == {"b.png": EXPECTED["b.png"]}


@given(st.lists(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 999)), min_size=3, max_size=6), min_size=1))
def test_each_outline_gives_the_box_around_it(outlines):
    expected = [[ends(axis) for ends in (min, max) for axis in zip(*points, strict=True)] for points in outlines]
    assert [list(map(float, box.values())) for box in boxes_in_cell(str(outlines))] == expected


PIECES = [*"[](){},;|: '", "1", "20.5", "-3", "cat", "bbox", "POLYGON ", ", dtype=f4", "np.int64(", "array("]


@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_any_cell_gives_boxes_or_none(text):
    assert all(isinstance(field, str) for box in boxes_in_cell(text) or () for field in box.values())
