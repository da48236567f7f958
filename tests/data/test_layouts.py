"""Folders as people keep them are read rightly, or refused with the option that settles them."""

import io
import shutil

import pytest
from evaluation_support import open_for_evaluation
from hypothesis import given, settings
from hypothesis import strategies as st
from image_sets import contents, make_classes, make_files
from PIL import Image

from visgraft import open_dataset
from visgraft.core.errors import ConfigError, DataError
from visgraft.data.formats.folder.layout import find_layout
from visgraft.data.formats.table import read_splits
from visgraft.data.formats.tree import Tree
from visgraft.data.open import open_splits


def make(root, folders):
    return make_files(root, *(f"{folder}/{number}.png" for folder in folders.split() for number in (1, 2)))


def understood(root, **options):
    """For each split, "folder=class" for each of its folders."""
    found = {}
    for split, part in read_splits(root, **options).items():
        pairs = {(each.key.rpartition("/")[0], "" if each.label is None else part.classes[each.label]) for each in part}
        found[split] = " ".join(sorted(map("=".join, pairs)))
    return found


def folders_of(expected):
    return " ".join(each.partition("=")[0] for split in expected.values() for each in split.split())


@pytest.mark.parametrize(
    "expected",
    [
        {"train": "training_set/a=a training_set/b=b", "test": "test_set/a=a test_set/b=b"},
        {"train": "seg_train/seg_train/a=a seg_train/seg_train/b=b", "test": "seg_test/seg_test/a=a"},
        {"train": "TrainData/a=a TrainData/b=b", "val": "ValData/a=a", "test": "TestData="},
        {"train": "trainset/a=a trainset/b=b", "val": "evalset/b=b"},
        {"train": "1-Training/a=a 1-Training/b=b", "val": "2-Validation/a=a 2-Validation/b=b"},
        {"train": "train/a=a train/b=b", "test": "test1="},
        {"train": "train=", "test": "test1="},
        {"train": "train/.22=.22 train/9mm=9mm", "val": "val/.22=.22"},
        {"train": "train/a=a train/b=b", "test": "test/unknown="},
        {"train": "train/a=a train/b=b", "val": "eval/a=a eval/b=b"},
        {"train": "x/y/train/a=a x/y/train/b=b", "val": "x/y/val/images/a=a"},
        {"train": "train/train/a=a train/train/b=b", "test": "train/test/a=a"},
        {"train": "a/train=a b/train=b", "val": "a/val=a b/val=b"},
        {"train": "a=a b=b", "test": "a/test=a b/test=b"},
        {"train": "a=a b=b c=c", "test": "test/a=a test/c=c"},
        {"train": "learn/a=a learn/b=b", "test": "test/a=a test/b=b"},
        {"train": "train/bus=bus train/train=train", "val": "val/train=train"},
        {"train": "train_cat=cat train_dog=dog", "test": "test_cat=cat test_dog=dog"},
        {"train": "train/Thin_ring=Thin_ring train/cat=cat", "val": "val/CAT=cat val/thin-ring=Thin_ring"},
        {None: "download/pets/cat=cat download/pets/dog=dog"},
        {None: "a/images=a b/images=b"},
        {None: "bullet_train=bullet_train test_tube=test_tube valley=valley"},
        {None: "bus=bus train=train truck=truck"},
        {None: "cat/indoors=cat cat/outdoors=cat dog/pups=dog"},
        {None: ".308=.308 12ga=12ga 9mm=9mm"},
    ],
    ids=folders_of,
)
def test_a_layout_is_told_from_its_content_also_in_a_zip(tmp_path, expected):
    root = make(tmp_path / "data", folders_of(expected))
    assert understood(root) == expected
    assert understood(shutil.make_archive(tmp_path / "zipped", "zip", tmp_path, "data")) == expected


@pytest.mark.parametrize(
    "choices",
    [
        {
            "classes": {None: "bus=bus train/diesel=train train/steam=train truck=truck"},
            "splits": {"train": "train/diesel=diesel train/steam=steam"},
        },
        {"classes": {None: "a=a b=b c=c test=test"}, "splits": {"train": "a=a b=b c=c", "test": "test="}},
        {
            "classes": {None: "day/cat=day day/dog=day night/cat=night night/dog=night"},
            "inner": {None: "day/cat=cat day/dog=dog night/cat=cat night/dog=dog"},
        },
        {
            "splits": {"train": "x/train/a=x x/train/b=x y/train/a=y y/train/b=y", "val": "x/val/a=x y/val/b=y"},
            "inner": {"train": "x/train/a=a x/train/b=b y/train/a=a y/train/b=b", "val": "x/val/a=a y/val/b=b"},
        },
    ],
)
def test_two_readings_are_refused_until_an_option_or_a_model_chooses(tmp_path, choices):
    make(tmp_path, folders_of(next(iter(choices.values()))))
    with pytest.raises(DataError, match="(?s)2 ways" + "".join(f".*--format folder:{name}" for name in choices)):
        open_dataset(tmp_path)
    for name, expected in choices.items():
        assert understood(tmp_path, format=f"folder:{name}") == expected
        assert understood(tmp_path, names=open_dataset(tmp_path, format=f"folder:{name}").classes) == expected
    with pytest.raises(ConfigError, match="Did you mean splits"):
        open_dataset(tmp_path, format="folder:split")


AFFIXES = st.sampled_from(["", "x_", "Set ", "01-"]), st.sampled_from(["", "_set", "Images", "2017", "data"])


@settings(derandomize=True, max_examples=60)
@given(*AFFIXES, st.sampled_from(["", "w/", "w/w/"]), st.booleans(), st.booleans(), st.integers(2, 5))
def test_any_naming_wrapping_and_order_gives_the_same_splits(before, after, wrapper, doubled, class_first, count):
    expected, keys = {}, []
    for split, word in (("train", "training"), ("val", "valid"), ("test", "test")):
        folder = "/".join([before + word + after] * (1 + doubled))
        for name in "pqrst"[:count]:
            keys.append(f"{wrapper}{name}/{folder}/1.png" if class_first else f"{wrapper}{folder}/{name}/1.png")
            expected[split, name] = keys[-1:]
    layout = find_layout(None, Tree.of_images(keys), "", ())
    assert {
        (split, name): each.images() for split in layout for name, each in layout[split].children.items()
    } == expected


def test_every_image_that_is_left_out_is_counted(tmp_path):
    make(tmp_path, "a b copy/a copy/b .NET a/.ipynb_checkpoints")
    dataset = open_dataset(make_files(tmp_path, "cover.png"))
    assert (len(dataset), dataset.classes) == (4, ["a", "b"])
    assert "(5): copy/a/1.png" in dataset.notes[0] and "a dot (2): .NET/1.png, .NET/2.png" in dataset.notes[1]


def test_data_beside_a_few_other_pictures_is_not_one_of_two_classes(tmp_path):
    make_classes(tmp_path / "a/pets", 9), make(tmp_path, "a/docs b/x/train/p b/x/train/q b/x/valid/p b/test")
    with pytest.raises(DataError, match="folder:inner: the classes are cat, dog"):
        open_dataset(tmp_path / "a")
    assert understood(tmp_path / "b") == {"train": "x/train/p=p x/train/q=q", "val": "x/valid/p=p"}


def test_most_images_are_never_left_out_unasked(tmp_path):
    make_files(make(tmp_path, "old new"), *(f"{number}.png" for number in range(5)))
    with pytest.raises(DataError, match=r"5 of the 9 images .* no class folder.*folder:classes"):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path, format="folder:classes")) == 4


@pytest.mark.parametrize("other", ["Thin ring", "thin_ring", "thin\u00a0ring", "thin-ring "])
def test_one_class_in_two_folders_is_refused(tmp_path, other):
    if (make_files(tmp_path, "thin ring/1.png", "disc/1.png") / other).exists():
        pytest.skip("the file system ignores letter case")
    make_files(tmp_path, f"{other}/2.png")
    with pytest.raises(DataError, match=r"look like one class.*folder:classes"):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path, format="folder:classes").classes) == 3


def test_signs_and_single_letters_are_not_spellings(tmp_path):
    assert len(open_dataset(make(tmp_path, "1 -1 1-1 1_1 O O-")).classes) == 6


def test_other_data_is_matched_to_known_classes_across_spellings(tmp_path):
    train, val = open_splits(make_classes(tmp_path / "a"), make_classes(tmp_path / "b", 1, ["Dog"]))
    assert val.classes == train.classes and contents(val) == [("Dog/Dog0.png", "dog")]
    assert open_for_evaluation(tmp_path / "b", ["cat", "eel", "DOG"])[0].label == 2


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("val/val_annotations.txt", "v1.png\tb\t0\t5\t9\t9\nv2.png\ta\t1\t1\t7\t7\n"),
        ("val/truth.csv", '\ufeffAnswers\r\n\r\nClass;Id\r\n"b";v1\r\na; v2\r\n'),
        ("lists/valid_labels.txt", "images\\v1.png  b\nimages\\v2.png a\n"),
    ],
)
def test_a_flat_split_takes_its_classes_from_its_list(tmp_path, file, text):
    make_files(make(tmp_path, "train/a/images train/b/images"), *(f"val/images/v{n}.png" for n in (1, 2, 3)))
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_bytes(text.encode())
    val = open_dataset(tmp_path, "val", format="folder")
    assert contents(val) == [("val/images/v1.png", "b"), ("val/images/v2.png", "a")]
    assert len(val.notes) == 1 and "(1): val/images/v3.png" in val.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1.png,0\n2.png,7", "line 2: no training folder is called '7'"),
        ("1.png,0\n2.png,1\t1", "line 2: no training folder"),
        ("1.png,0\n1.png,1", "line 2: val/1.png is '1' here"),
        ("1.png,0,1\n2.png,1,0", "columns 2 and 3"),
    ],
)
def test_a_doubtful_list_is_refused(tmp_path, text, message):
    (make(tmp_path, "train/0 train/1 val") / "val/list.txt").write_text(text)
    with pytest.raises(DataError, match=message):
        open_dataset(tmp_path, format="folder")


def test_a_sample_submission_labels_nothing(tmp_path):
    (make(tmp_path, "train/a train/b test") / "test/sample_submission.csv").write_text("id,label\n1.png,a\n2.png,a")
    assert open_dataset(tmp_path, "test").truth is None


def test_like_named_classes_are_no_masks(shared_data, tmp_path):
    for name, flower in (("mask", "daisy"), ("no_mask", "roses")):
        (tmp_path / name).mkdir()
        for number, path in enumerate(sorted((shared_data / "flowers/val" / flower).iterdir())[:10]):
            with Image.open(io.BytesIO(path.read_bytes())) as image:
                image.resize((64, 64)).save(tmp_path / name / f"{number}.png")
    assert open_dataset(tmp_path).classes == ["mask", "no_mask"]


def test_a_photo_in_several_class_folders_asks_for_the_task(tmp_path):
    shutil.copy(make_classes(tmp_path) / "cat/cat0.png", tmp_path / "dog")
    with pytest.raises(DataError, match=r"cat/cat0.png and dog/cat0.png.*--task multilabel"):
        open_dataset(tmp_path)
    assert open_dataset(tmp_path, task="multilabel")[0].tags == [0, 1]
    assert len(open_dataset(tmp_path, task="classify")) == 11
    assert "Each copy is taken as a sample" in open_dataset(make_classes(tmp_path, 40)).notes[0]
