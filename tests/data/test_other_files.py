"""Files beside the images that name many of them: lists of splits, labels that no format reads, and harmless ones."""

import hashlib
import json
import shutil
import zipfile

import pytest
from image_sets import encode, make_files, noise

from visgraft import open_dataset
from visgraft.core.errors import ConfigError, DataError
from visgraft.data import check_data, pack_dataset
from visgraft.data.formats.format import as_read_before
from visgraft.data.formats.table import read_splits
from visgraft.data.open import open_splits

KEYS = [f"{name}/{name[0]}{number}.png" for name in ("ant", "bee", "cow") for number in range(6)]
TEST, VAL = KEYS[::3], KEYS[1::3]
TRAIN = [key for key in KEYS if key not in TEST]
STORED = [f"{'day' if number % 2 else 'night'}/p{number}.png" for number in range(12)]
LABELS = {key: ("Käfer", "Möwe", "Bär")[number % 3] for number, key in enumerate(STORED)}


def write(root, files, encoding="utf-8"):
    for name, lines in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("".join(f"{line}\n" for line in lines), encoding=encoding)
    return root


def images(root, keys=KEYS):
    return make_files(root, *(f"images/{key}" for key in keys))


def divided(root, **options):
    splits = read_splits(root, **options)
    return {split: sorted("/".join(each.key.split("/")[-2:]) for each in part) for split, part in splits.items()}


def names(keys):
    return [key.partition("/")[2] for key in keys]


@pytest.mark.parametrize(
    "files",
    [
        {"meta/train.txt": [key[:-4] for key in TRAIN], "meta/test.txt": [key[:-4] for key in TEST]},
        {"TrainImages.txt": TRAIN, "TestImages.txt": TEST},
        {"train_val_list.txt": names(TRAIN), "test_list.txt": names(TEST)},
        {"testlist.txt": [f".\\images\\{key}".replace("/", "\\") for key in TEST]},
        {"train.json": [json.dumps({"files": TRAIN})], "test.json": [json.dumps(TEST, indent=1)]},
        {"train2.txt": KEYS[:9], "test2.txt": KEYS[9:], "train1.txt": TRAIN, "test1.txt": TEST},
        {
            "images.txt": [f"{number} {key}" for number, key in enumerate(KEYS, 1)],
            "train_test_split.txt": [f"{number} {int(key in TRAIN)}" for number, key in enumerate(KEYS, 1)],
        },
    ],
    ids=" ".join,
)
def test_lists_give_the_splits_also_in_a_zip_and_in_a_continued_run(tmp_path, files):
    root = write(images(tmp_path / "data"), files)
    archive = shutil.make_archive(tmp_path / "data", "zip", root)
    expected = {"train": TRAIN, "test": TEST}
    assert divided(root) == divided(archive) == divided(root, **as_read_before(2, "folder")) == expected
    assert not any("left out" in note for note in open_dataset(root).notes)
    assert divided(root, format="folder:classes") == divided(root, **as_read_before(1, None)) == {None: KEYS}


def test_lists_divide_numbered_images_a_table_and_its_pack(tmp_path):
    rows = [f"{number}.png,{'ab'[number % 2]}" for number in range(9)]
    files = {"labels.csv": ["path,label", *rows], "trainval.txt": range(6), "val.txt": [4, 5], "test.txt": [6, 7]}
    root = write(make_files(tmp_path / "data", *(f"{number}.png" for number in range(9))), files)
    expected = {"train": ["0.png", "1.png", "2.png", "3.png"], "val": ["4.png", "5.png"], "test": ["6.png", "7.png"]}
    pack_dataset(root, tmp_path / "pack")
    assert divided(root) == divided(tmp_path / "pack") == expected
    assert "none of those lists (1): 8.png" in " ".join(open_dataset(root).notes)


def test_lists_divide_whichever_of_two_readings_is_chosen(tmp_path):
    joint = [f"{key} {key[:3]} {'striped dotted' * (number % 3 == 1)}" for number, key in enumerate(KEYS)]
    files = {"labels/joint_anno.txt": joint, "labels/train1.txt": TRAIN, "labels/test1.txt": TEST}
    write(images(tmp_path), files)
    assert divided(tmp_path, format="folder") == divided(tmp_path, format="table") == {"train": TRAIN, "test": TEST}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"train.txt": KEYS, "test.txt": TEST}, "is in both test.txt and train.txt"),
        ({"test_easy.txt": TEST, "test_hard.txt": VAL}, "give different test images"),
        ({"train.txt": TRAIN}, "names only 12 of the 18"),
        ({"test.txt": [f"elsewhere/{name}" for name in names(TEST)]}, "only in part"),
    ],
)
def test_unclear_lists_are_refused_but_stop_no_run(tmp_path, files, cause):
    with pytest.raises(DataError, match=f"{cause}.*--format folder:classes"):
        open_dataset(write(images(tmp_path), files))
    assert divided(tmp_path, **as_read_before(2, "folder")) == {None: KEYS}


@pytest.mark.parametrize("task", [None, "classify", "multilabel"])
@pytest.mark.parametrize(
    ("name", "lines", "encoding"),
    [
        ("labels.json", [json.dumps(LABELS)], "utf-8"),
        ("a/b.json", [json.dumps([{"k": each, "f": key} for key, each in LABELS.items()], indent=1)], "utf-8"),
        ("notes.jsonl", [json.dumps({"f": key[-6:].strip("/"), "k": each}) for key, each in LABELS.items()], "utf-8"),
        ("all.xml", [f'<photo file="{key}"><kind>{each}</kind></photo>' for key, each in LABELS.items()], "utf-16"),
        ("ages.yaml", [f"{key}: {number * 1.5}" for number, key in enumerate(STORED)], "utf-8"),
        ("labels.xlsx", ["PK"], "utf-8"),
    ],
)
def test_folders_do_not_win_over_labels_that_are_not_understood(tmp_path, name, lines, encoding, task):
    write(make_files(tmp_path, *STORED), {name: lines}, encoding)
    with pytest.raises(DataError, match="--format folder") as refusal:
        open_dataset(tmp_path, task=task)
    assert name in str(refusal.value)
    for options in ({"format": "folder"}, as_read_before(1, None), as_read_before(2, "folder")):
        assert open_dataset(tmp_path, task=task, **options).classes == ["day", "night"]


@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_a_task_does_not_hand_a_faulty_tables_images_to_the_folders(tmp_path, task):
    write(make_files(tmp_path, *STORED), {"train.csv": ["path,label", *(f"{key},a,b" for key in STORED)]})
    with pytest.raises(DataError, match=r"line 2 of .*train\.csv"):
        open_dataset(tmp_path, task=task)


def test_boxes_beside_class_folders_are_pointed_to(tmp_path):
    rows = [f"../../{key},{key[:3]},1,1,5,5" for key in KEYS]
    write(make_files(tmp_path, *KEYS), {"more/old/all.csv": ["path,label,xmin,ymin,xmax,ymax", *rows]})
    for task in (None, "detect"):
        with pytest.raises(DataError, match=r"all\.csv.*give that file"):
            open_dataset(tmp_path, task=task)


@pytest.mark.parametrize(
    "files",
    [
        {"files.txt": KEYS},
        {"sums.txt": [f"{hashlib.sha256(key.encode()).hexdigest()}  ./images/{key}" for key in KEYS]},
        {"index.jsonl": [json.dumps({"file": key, "kind": key[:3], "size": row}) for row, key in enumerate(KEYS)]},
        {"index.json": [json.dumps({key: ord(key[0]) for key in KEYS})]},
        {"answers.jsonl": [json.dumps({"path": key, "confidence": row / 20}) for row, key in enumerate(KEYS)]},
        {"runs/1/run.json": ["{}"], "runs/1/val_errors.csv": VAL},
        {"latest.txt": TEST, "values.txt": VAL, "prices.xlsx": ["PK"]},
    ],
    ids=" ".join,
)
def test_files_that_add_nothing_to_the_folders_change_nothing(tmp_path, files):
    assert divided(write(images(tmp_path), files)) == {None: KEYS}


def test_a_column_option_needs_some_data_with_columns(tmp_path):
    folder = make_files(tmp_path / "data", *KEYS)
    for use in (open_dataset, open_splits, check_data):
        with pytest.raises(ConfigError, match=r"split_column is set.*format folder"):
            use(folder, split_column="part")
    table = write(make_files(tmp_path / "more", *KEYS), {"t.csv": ["path,kind", *(f"{k},{k[:3]}" for k in KEYS)]})
    for pair in ((folder, table / "t.csv"), (table / "t.csv", folder)):
        assert [len(part) for part in open_splits(*pair, label_column="kind")] == [18, 18]


@pytest.mark.parametrize("name", ["test1", "test_images", "testset", "Test Data", "unknown"])
def test_a_flat_folder_of_test_images_is_no_class_unasked(tmp_path, name):
    make_files(tmp_path, *KEYS, *(f"{name}/t{number}.png" for number in range(4)))
    if name == "unknown":
        write(tmp_path, {"sample_submission.csv": ["id,label", *(f"t{number},ant" for number in range(4))]})
    with pytest.raises(DataError, match="--format folder"):
        open_dataset(tmp_path)


def test_classes_before_their_boxes_label_a_flat_validation_folder(tmp_path):
    make_files(tmp_path, *(f"LOC/train/{key}" for key in KEYS), "LOC/val/v0.png", "LOC/val/v1.png")
    rows = [f"{key[4:-4]},{key[:3]} 1 2 {number} 9" for number, key in enumerate(KEYS)]
    with pytest.raises(DataError, match="give only the training folder"):
        open_splits(tmp_path)
    val = ["ImageId,PredictionString", "v0,bee 1 2 3 4", "v1,cow 1 2 3 4 cow 2 3 4 5"]
    write(tmp_path, {"train_solution.csv": [val[0], *rows], "val_solution.csv": val})
    train, val = open_splits(tmp_path, task="classify")
    assert (len(train), train.classes, val.labels.tolist()) == (18, ["ant", "bee", "cow"], [1, 2])


def test_other_words_for_splits_and_an_index_of_letters_get_advice(tmp_path):
    make_files(tmp_path / "es", *(f"entrenamiento/{key}" for key in KEYS), *(f"prueba/{key}" for key in TEST))
    with pytest.raises(DataError, match=r"Rename them.*entrenamiento --val .*prueba"):
        open_dataset(tmp_path / "es")
    with pytest.raises(DataError, match="folder:inner: the classes are arch, attic, bar"):
        open_dataset(make_files(tmp_path / "places", "a/arch/1.png", "a/attic/2.png", "b/bar/3.png"))


def zipped(path, members):
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for seed, (name, content) in enumerate(members):
            archive.writestr(name, content or encode(noise(seed=seed)))
    return path


def test_names_in_a_zip_are_right_or_refused(tmp_path):
    table = "path,label\ncaf\xe91.png,a\ncaf\xe92.png,b\n"
    accents = zipped(tmp_path / "mac.zip", [("cafe\u03011.png", ""), ("cafe\u03012.png", ""), ("t.csv", table)])
    assert not open_dataset(accents).notes
    plain = zipped(tmp_path / "old.zip", [("QQQQ/1.png", ""), ("b/2.png", "")]).read_bytes()
    (tmp_path / "de.zip").write_bytes(plain.replace(b"QQQQ", "Möwe".encode("cp850")))
    assert open_dataset(tmp_path / "de.zip").classes == ["Möwe", "b"]
    (tmp_path / "zh.zip").write_bytes(plain.replace(b"QQQQ", "猫咪".encode("gbk")))
    with pytest.raises(DataError, match="old encoding"):
        open_dataset(tmp_path / "zh.zip")
    with pytest.warns(UserWarning, match="Duplicate"):
        twice = zipped(tmp_path / "twice.zip", [("a/1.png", ""), ("a/1.png", "")])
    with pytest.raises(DataError, match=r"two different files called a/1\.png"):
        open_dataset(twice)


def test_of_archives_for_each_split_the_training_one_is_offered(tmp_path):
    for name in ("test", "train", "valid"):
        zipped(tmp_path / f"{name}.zip", [("a/1.png", "")])
    with pytest.raises(DataError, match=r"such as \S*train\.zip --val \S*valid\.zip"):
        open_dataset(tmp_path)
