import json

import numpy as np
import pytest
import torch
from archive_support import pack
from box_support import HEIGHT, IMAGE, WIDTH, boxes_in, write_files
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_convert
from tsv_samples import image_bytes

import visgraft
from visgraft.core.errors import ConfigError, DataError

BOXES = [("a", "disc", 8, 4, 40, 20), ("b", "ring", 2, 6, 30, 36), ("a", "ring", 50, 10, 70, 30)]
EXPECTED = {"a.png": [BOXES[0][1:], BOXES[2][1:]], "b.png": [BOXES[1][1:]]}
NAMELESS = {key: [("object", *box[1:]) for box in boxes] for key, boxes in EXPECTED.items()}
IMAGES = {"a.png": IMAGE, "b.png": IMAGE}
HEADER, ROW = "filename,class,xmin,ymin,xmax,ymax", "{id}.png,{name},{x1},{y1},{x2},{y2}"


def text(header, row, boxes=BOXES):
    """In `row`, capitals stand for shares of the image."""
    lines = [header] * bool(header)
    for image, name, x1, y1, x2, y2 in boxes:
        xs = {"x1": x1, "x2": x2, "w": x2 - x1, "cx": (x1 + x2) / 2}
        ys = {"y1": y1, "y2": y2, "h": y2 - y1, "cy": (y1 + y2) / 2}
        shares = {
            key.upper(): value / side for each, side in ((xs, WIDTH), (ys, HEIGHT)) for key, value in each.items()
        }
        lines.append(row.format(id=image, name=name, number=int(name == "ring"), **xs, **ys, **shares))
    return "\n".join(lines) + "\n"


def table(root, header, row, boxes=BOXES, **more):
    return write_files(root, IMAGES | {"boxes.csv": text(header, row, boxes)} | more) / "boxes.csv"


TABLES = {
    "tensorflow": ("filename,width,height,class,xmin,ymin,xmax,ymax", "{id}.png,80,40,{name},{x1},{y1},{x2},{y2}"),
    "retinanet": ("", "{id}.png,{x1},{y1},{x2},{y2},{name}"),
    "tensorflow without its header": ("", "{id}.png,80,40,{name},{x1},{y1},{x2},{y2}"),
    "spaces": ("", "{id}.png {name} {x1} {y1} {w} {h}"),
    "class numbers": ("", "{id}.png,{x1},{y1},{x2},{y2},{number}"),
    "class numbers first": ("", "{id}.png\t{number}\t{CX}\t{CY}\t{W}\t{H}"),
    "keras": ("", "{id}.png {x1},{y1},{x2},{y2},{number}"),
    "open images": (
        "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax",
        "{id},x,/m/{number},1,{X1},{X2},{Y1},{Y2}",
    ),
    "vott": ('"image","xmin","ymin","xmax","ymax","label"', '"{id}.png",{x1}.001,{y1}.001,{x2},{y2},"{name}"'),
    "makesense": (
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height",
        "{name},{x1},{y1},{w},{h},{id}.png,80,40",
    ),
    "lisa": (
        "Filename;Annotation tag;Upper left corner X;Upper left corner Y;Lower right corner X;Lower right corner Y",
        "{id}.png;{name};{x1};{y1};{x2};{y2}",
    ),
    "a title and decimal commas": (
        "Boxes\n\nFile;Label;Left;Top;Right;Bottom",
        "{id}.png;{name};{x1},1;{y1};{x2};{y2}",
    ),
    "a shared word": ("image,label,Car xmin,Car ymin,Car xmax,Car ymax", ROW),
    "centres": ("image,x_center,y_center,width,height,cls", "{id}.png,{CX},{CY},{W},{H},{name}"),
    "x and y": ("image,width,height,x,y,w,h,class_id,class_name", "{id}.png,80,40,{x1},{y1},{w},{h},{number},{name}"),
    "the size of the box too": (
        "path,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,width,height,kind",
        "{id}.png,{x1},{y1},{x2},{y2},{w},{h},{name}",
    ),
    "four points": ("image,x1,y1,x2,y2,x3,y3,x4,y4,label", "{id}.png,{cx},{y1},{x2},{cy},{cx},{y2},{x1},{cy},{name}"),
    "sizes in a cell": ("image_id,width,height,bbox,label", '{id},80,40,"[{x1}.0, {y1}.0, {w}.0, {h}.0]",{name}'),
    "corners in a cell": ("image,box,label", '{id}.png,"({x1}, {y1}, {x2}, {y2})",{name}'),
    "a cell that says how": ("image,bbox_xyxy,label", "{id}.png,{X1} {Y1} {X2} {Y2},{name}"),
    "fields in a cell": (
        "image,width,height,annotations",
        "{id}.png,80,40,\"[{{'x': {x1}, 'y': {y1}, 'width': {w}, 'height': {h}, 'label': '{name}'}}]\"",
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables(tmp_path, name):
    names = {"classes.txt": "disc\nring", "class-descriptions.csv": "/m/0,disc\n/m/1,ring"}
    path = table(tmp_path / "set", *TABLES[name], **names)
    assert boxes_in(path) == boxes_in(path.parent) == boxes_in(pack(path.parent, "zip")) == EXPECTED


@pytest.mark.parametrize("name", TABLES)
def test_boxes_are_never_a_classifiers_labels(tmp_path, name):
    with pytest.raises(DataError):
        visgraft.open_dataset(table(tmp_path, *TABLES[name]), task="classify")


@pytest.mark.parametrize(
    "cell", ["8 4 40 20;50 10 70 30", "[[8, 4, 32, 16], [50, 10, 20, 20]]", "[[8 4 40 20]\n [50 10 70 30]]"]
)
def test_several_boxes_in_a_cell(tmp_path, cell):
    rows = f'image_name,BoxesString,domain\na,"{cell}",x\nb,no_box,y\n'
    write_files(tmp_path, {"train/a.png": IMAGE, "train/b.png": IMAGE, "train.csv": rows})
    assert boxes_in(tmp_path) == NAMELESS | {"b.png": []}


def test_label_studios_percent(tmp_path):
    box = {
        "x": 10,
        "y": 10,
        "width": 40,
        "height": 40,
        "rotation": 0,
        "rectanglelabels": ["disc"],
        "original_width": 80,
    }
    cell = json.dumps([box]).replace('"', '""')
    path = table(tmp_path, "annotator,id,image,label", "1,7,/data/upload/1/a.png,CELL", BOXES[:1])
    path.write_text(path.read_text().replace("CELL", f'"{cell}"'))
    assert boxes_in(path) == {"a.png": [BOXES[0][1:]]}


@given(st.sampled_from(["xyxy", "xywh", "cxcywh"]), st.booleans(), st.integers(0, 999))
def test_content_tells_the_convention(tmp_path_factory, convention, in_shares, seed):
    corners = np.sort(np.random.default_rng(seed).uniform(0, 1, (40, 2, 2)), axis=1).reshape(-1, 4)
    scale = np.array([WIDTH, HEIGHT] * 2)
    written = box_convert(torch.tensor(corners * (1 if in_shares else scale)), "xyxy", convention).tolist()
    rows = "image,bbox\n" + "".join(f'a.png,"{box}"\n' for box in written)
    root = write_files(tmp_path_factory.mktemp("boxes"), {"a.png": IMAGE, "boxes.csv": rows})
    np.testing.assert_allclose(visgraft.open_dataset(root)[0].boxes, corners * scale, atol=1e-4)


@pytest.mark.parametrize(
    ("header", "row", "readings"),
    [
        ("image,bbox", '{id}.png,"[8, 4, 32, 16]"', {"xyxy": (8, 4, 32, 16), "xywh": (8, 4, 40, 20)}),
        ("image,x,y,w,h", "{id}.png,0.3,0.3,0.4,0.4", {"xywh": (24, 12, 56, 28), "cxcywh": (8, 4, 40, 20)}),
    ],
)
def test_what_reads_in_two_ways_is_refused_with_the_option(tmp_path, header, row, readings):
    path = table(tmp_path, header, row, BOXES[:1])
    with pytest.raises(DataError, match=".*".join(f"--format boxes:{name} for" for name in readings)):
        visgraft.open_dataset(path)
    for name, box in readings.items():
        assert boxes_in(path, format=f"boxes:{name}") == {"a.png": [("object", *box)]}
    with pytest.raises(ConfigError, match="After boxes:"):
        visgraft.open_dataset(path, format="boxes:xyxy+xywh")


def test_percent_is_not_taken_for_pixels(tmp_path):
    path = table(tmp_path, HEADER, "a.png,disc,10.5,20,50,100", BOXES[:1], **{"a.png": image_bytes(0, (400, 300))})
    with pytest.raises(DataError, match="boxes:percent or --format boxes:pixels"):
        visgraft.open_dataset(path)
    assert boxes_in(path, format="boxes:percent+xyxy") == {"a.png": [("disc", 42, 60, 200, 300)]}


def test_a_column_that_may_be_the_class_is_asked_about(tmp_path):
    columns, row = "image,xmin,ymin,xmax,ymax,", "{id}.png,{x1},{y1},{x2},{y2},of {id}"
    assert boxes_in(table(tmp_path, columns + "source", row)) == NAMELESS
    path = table(tmp_path, columns + "fruit", row)
    with pytest.raises(DataError, match=r"If 'fruit' holds the classes.*label_column.*boxes:one-class"):
        visgraft.open_dataset(path)
    assert boxes_in(path, format="boxes:one-class") == NAMELESS
    assert visgraft.open_dataset(path, label_column="fruit").classes == ["of a", "of b"]


@pytest.mark.parametrize(
    ("header", "row", "empty"), [(*TABLES["retinanet"], ",,,,,"), (HEADER, ROW, ",No finding,NaN,,,")]
)
def test_a_row_without_a_box_is_background(tmp_path, header, row, empty):
    path = table(tmp_path, header, row, **{"0.png": IMAGE})
    first = f"{header}\n" * bool(header)
    path.write_text(f"{first}0.png{empty}\n{path.read_text().removeprefix(first)}")
    assert boxes_in(path) == EXPECTED | {"0.png": []} and visgraft.open_dataset(path).classes == ["disc", "ring"]


def test_flags_and_spellings(tmp_path):
    path = table(tmp_path, f"{HEADER},IsGroupOf,difficult", ROW + ",{number},1", [*BOXES, ("b", "Ring", 1, 1, 5, 5)])
    dataset = visgraft.open_dataset(path)
    assert (dataset.annotation(0).crowd.tolist(), dataset.annotation(0).difficult.all()) == ([False, True], True)
    assert dataset.classes == ["disc", "ring"]


TRAIN, VAL = text(HEADER, ROW, BOXES[::2]), text(HEADER, ROW, BOXES[1:2])


@pytest.mark.parametrize(
    "files",
    [
        {"train/_annotations.csv": TRAIN, "valid/_annotations.csv": VAL, "train/a.png": IMAGE, "valid/b.png": IMAGE},
        {"data/train_labels.csv": TRAIN, "data/val_labels.csv": VAL, "images/a.png": IMAGE, "images/b.png": IMAGE},
        {"train.csv": TRAIN, "val.csv": VAL, "all.csv": text(HEADER, ROW), **IMAGES},
        {"boxes.csv": text(f"{HEADER},part", ROW + ",{id}!").replace("a!", "train").replace("b!", "val"), **IMAGES},
        {
            "boxes.csv": text("", "{id}!,gs://x/{id}.png,{name},{X1},{Y1},,,{X2},{Y2},,")
            .replace("a!", "TRAIN")
            .replace("b!", "VALIDATION"),
            **IMAGES,
        },
    ],
    ids=["roboflow", "tensorflow", "with the whole", "column", "automl"],
)
def test_splits(tmp_path, files):
    write_files(tmp_path, files)
    assert [boxes_in(tmp_path, split) for split in ("train", "val")] == [{key: EXPECTED[key]} for key in EXPECTED]


def test_an_image_whose_boxes_are_in_two_splits_is_refused(tmp_path):
    write_files(
        tmp_path, {"train.csv": text(HEADER, ROW, BOXES[:2]), "val.csv": text(HEADER, ROW, BOXES[2:]), **IMAGES}
    )
    with pytest.raises(DataError, match=r"a\.png is in train on line 2 of .*train\.csv, and in val on line 2"):
        visgraft.open_dataset(tmp_path)


def test_class_folders_with_one_box_an_image_read_in_two_ways(tmp_path):
    rows = text(HEADER, "{name}/" + ROW, BOXES[:2])
    write_files(tmp_path, {"disc/a.png": IMAGE, "ring/b.png": IMAGE, "boxes.csv": rows})
    with pytest.raises(DataError, match=r"(?s)--task classify.*--task detect"):
        visgraft.open_dataset(tmp_path)
    assert visgraft.open_dataset(tmp_path, task="classify").labels.tolist() == [0, 1]
    assert boxes_in(tmp_path, task="detect")["b.png"] == EXPECTED["b.png"]


def test_predictions_are_data_only_if_they_are_named(tmp_path):
    rows = text("path,label,confidence,x1,y1,x2,y2", "{id}/{id}.png,{name},0.9,{x1},{y1},{x2},{y2}")
    write_files(tmp_path, {"a/a.png": IMAGE, "b/b.png": IMAGE, "found.csv": rows})
    assert visgraft.open_dataset(tmp_path).task == "classify" and boxes_in(tmp_path / "found.csv") == EXPECTED


@pytest.mark.parametrize(
    ("header", "row", "cause"),
    [
        (HEADER, "a.png,disc,8,4,,20", "line 2 of .*boxes.csv has no 'xmax'"),
        (HEADER, "a.png,disc,8,4,wide,20", "line 2 of .*boxes.csv"),
        (HEADER, "a.png,,8,4,40,20", "line 2 of .*boxes.csv has a box of class ''"),
        (HEADER, "a.png,disc,8,4,40,20,1", "line 2 of .*boxes.csv has 7 cells"),
        (f"{HEADER},angle", "a.png,disc,8,4,40,20,30", "line 2 of .*turned by 30"),
        ("image,bbox", 'a.png,"[8, 4, 32, 16, 1]"', "line 2 of .* is no box"),
        ("image,bbox", 'a.png,"[500, 400, 300, 200]"', "do not fit their images"),
        ("image,boxes", "a.png,\"[{{'x': 1, 'y': 1, 'w': 2, 'h': print(2)}}]\"", "line 2 of .* is no box"),
        ("image,label,links,oben,rechts,unten", ROW + "\na.png,ring,1,2,3,5", "seems to hold boxes.*Call the columns"),
        ("image,width,height,x,y", "a.png,80,40,8,4", "points and not boxes.*--task regress"),
    ],
)
def test_bad_input_is_named(tmp_path, header, row, cause):
    path = table(tmp_path, header, row, BOXES[:1])
    for given_path in (path, tmp_path):
        with pytest.raises(DataError, match=cause):
            visgraft.open_dataset(given_path)
