from xml.etree import ElementTree

import pytest
from tsv_samples import image_bytes

from visgraft.core.errors import DataError
from visgraft.data.formats.voc.dataset import is_voc, open_voc_splits

CORNERS = "<bndbox><ymin>2</ymin><xmin> 1.5 </xmin><xmax>5</xmax><ymax>6</ymax></bndbox>"


def xml(name="cat", size="<width>12</width><height>8</height>"):
    part = f"<part><name>head</name>{CORNERS.replace('5', '3')}</part>"
    thing = f"<object>{part}<name> {name} </name><difficult>1</difficult>{CORNERS}</object>"
    return f"<annotation><filename>C:\\old.jpg</filename><size>{size}</size>{thing}</annotation>"


def write(root, texts, annotations="Annotations", images="JPEGImages", **lists):
    for folder in (annotations, images, *(["ImageSets/Main"] if lists else [])):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for stem, text in texts.items():
        (root / annotations / f"{stem}.xml").write_bytes(text.encode())
        (root / images / f"{stem}.PNG").write_bytes(image_bytes(0))
    for name, text in lists.items():
        (root / "ImageSets/Main" / f"{name}.txt").write_bytes(text.encode())
    return root


def test_the_public_sample_agrees_with_torchvision(shared_data):
    from torchvision.datasets import VOCDetection

    splits = open_voc_splits(shared_data / "bccd")
    assert {name: len(part) for name, part in splits.items()} == {"train": 205, "val": 87, "test": 72}
    for part in splits.values():
        assert part.classes == ["Platelets", "RBC", "WBC"]
        for index in range(len(part)):
            tree = ElementTree.parse(shared_data / "bccd/Annotations" / part.key(index).replace(".jpg", ".xml"))
            objects = VOCDetection.parse_voc_xml(tree.getroot())["annotation"]["object"]
            found = part.annotation(index)
            corners = [[int(each["bndbox"][tag]) for tag in ("xmin", "ymin", "xmax", "ymax")] for each in objects]
            corners = [[x1 - (x1 == x2), y1 - (y1 == y2), x2, y2] for x1, y1, x2, y2 in corners]
            assert found.boxes.tolist() == corners
            assert [part.classes[label] for label in found.box_labels] == [each["name"] for each in objects]


@pytest.mark.parametrize(
    ("below", "annotations", "images", "split"),
    [
        (".", "Annotations", "JPEGImages", None),
        ("VOCdevkit/VOC2012", "annotations", "images", None),
        (".", ".", ".", None),
        ("valid", ".", ".", "val"),
    ],
)
def test_layouts(tmp_path, below, annotations, images, split):
    assert not is_voc(tmp_path)
    empty = "\ufeff<annotation></annotation>"
    write(tmp_path / below, {"a.1": xml(size="<width>0</width><height>0</height>"), "b": empty}, annotations, images)
    assert is_voc(tmp_path)
    dataset = open_voc_splits(tmp_path)[split]
    assert (dataset.classes, dataset[0].key, dataset[0].boxes.tolist()) == (["cat"], "a.1.PNG", [[1.5, 2, 5, 6]])
    assert (dataset.annotation(0).difficult.tolist(), dataset[1].boxes.shape) == ([True], (0, 4))


def test_lists_as_people_write_them(tmp_path):
    texts = {"a": xml("dog"), "b": xml(), "c": xml("dog")}
    write(tmp_path, texts, trainval="\ufeffb \r\n\r\nJPEGImages\\a.PNG", Test="c\n", cat_train="a -1\n")
    splits = open_voc_splits(tmp_path)
    found = {name: [(sample.key, *sample.box_labels) for sample in part] for name, part in splits.items()}
    assert found == {"train": [("b.PNG", 0), ("a.PNG", 1)], "test": [("c.PNG", 1)]}


@pytest.mark.parametrize(
    ("text", "val", "cause"),
    [
        (xml("cot"), "b", r"b\.xml, object 1: the class 'cot' is not in the training split"),
        (xml(), "\nc", r"val\.txt, line 2: there is no XML file for 'c'"),
        (xml()[:-5], "b", r"b\.xml.*line 1"),
        (xml().replace("<ymax>6</ymax>", ""), "b", r"b\.xml, object 1 has no ymax"),
        (xml().replace("1.5", "1,5"), "b", r"b\.xml, object 1.*1,5"),
        ('<!DOCTYPE a [<!ENTITY b "c">]>' + xml("&b;"), "b", r"b\.xml.*DOCTYPE"),
        ("<html/>", "b", r"b\.xml is not a VOC annotation"),
    ],
    ids=["class", "list", "cut", "corner", "comma", "entity", "other"],
)
def test_bad_input_is_named(tmp_path, text, val, cause):
    with pytest.raises(DataError, match=cause):
        open_voc_splits(write(tmp_path, {"a": xml(), "b": text}, train="a", val=val))


def test_only_the_training_list_must_have_images(tmp_path):
    assert list(open_voc_splits(write(tmp_path, {"a": xml()}, train="a", test=""))) == ["train"]
    with pytest.raises(DataError, match=r"train\.txt is empty"):
        open_voc_splits(write(tmp_path, {}, train="\n", test="a"))


def test_a_missing_image_is_named(tmp_path):
    (write(tmp_path, {"a": xml()}) / "JPEGImages/a.PNG").unlink()
    with pytest.raises(DataError, match=r"cannot read .*JPEGImages.old\.jpg \(image 1 of"):
        open_voc_splits(tmp_path)[None][0]
