import json
import pickle
import random
import shutil
import tarfile
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from archive_support import PACKINGS, pack, write_tar, write_zip
from image_sets import contents, encode, make_classes, make_files, noise

from visgraft.core.errors import DataError
from visgraft.data.archives import members
from visgraft.data.archives.path import through_archive
from visgraft.data.archives.ranges import FileRanges
from visgraft.data.check import check_data
from visgraft.data.images.listing import find_images
from visgraft.data.open import open_dataset, open_splits
from visgraft.data.pack.write import pack_dataset
from visgraft.data.screening import fingerprint, screen

PHOTO = encode(noise(0))
NAMES = [f"{number}.png" for number in range(10)]


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines))


def split_folders(root):
    for split in ("train", "val"):
        make_classes(root / split)


def label_table(root):
    make_files(root / "images", *NAMES)
    write(root / "labels.csv", "path,label", *(f"{name},{'ab'[row % 2]}" for row, name in enumerate(NAMES)))


def coco(root):
    make_files(root / "images", *NAMES)
    images = [{"id": row, "file_name": name} for row, name in enumerate(NAMES)]
    boxes = [{"id": row + 1, "image_id": row, "category_id": 1, "bbox": [1, 2, 8, row + 1]} for row in range(10)]
    document = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "disc"}]}
    write(root / "annotations/instances.json", json.dumps(document))


def voc(root):
    make_files(root / "JPEGImages", *NAMES)
    box = "<object><name>disc</name><bndbox><xmin>2</xmin><ymin>2</ymin><xmax>9</xmax><ymax>8</ymax></bndbox></object>"
    for row in range(10):
        write(root / f"Annotations/{row}.xml", f"<annotation>{box}</annotation>")


def yolo(root):
    for split in ("train", "valid"):
        make_files(root / split / "images", *NAMES)
        for row in range(10):
            write(root / split / f"labels/{row}.txt", "0 0.5 0.5 0.4 0.4")
    write(root / "data.yaml", "train: ../train/images", "val: ../valid/images", "names: [disc]")


def box_table(root):
    make_files(root / "images", *NAMES)
    write(root / "boxes.csv", "filename,class,xmin,ymin,xmax,ymax", *(f"{name},disc,1,2,9,8" for name in NAMES))


def competition(root):
    make_files(root / "train_images", *NAMES)
    write(root / "train.csv", "id,label", *(f"{row},{'ab'[row % 2]}" for row in range(10)))


def path_lists(root):
    for split in ("train", "val"):
        make_files(root / split, *NAMES)
        write(root / f"meta/{split}.txt", *(f"{name} {row % 2}" for row, name in enumerate(NAMES)))


def packed_tsv(root):
    pack_dataset(make_classes(root.parent / "loose"), root)


LAYOUTS = [make_classes, split_folders, label_table, competition, path_lists, coco, voc, yolo, box_table, packed_tsv]


@pytest.mark.parametrize(("packing", "top"), [("zip", "packed"), ("stored.zip", ""), ("tar", "home/me/a"), ("tar", "")])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_archive_reads_as_its_folder(tmp_path, layout, packing, top):
    layout(folder := tmp_path / "data")
    expected = [(fingerprint(part), part.task, part[0].image.tolist()) for part in open_splits(folder)]
    archive = pack(folder, packing, top)
    shutil.rmtree(folder)
    before = sorted(tmp_path.rglob("*"))
    parts = pickle.loads(pickle.dumps(open_splits(archive)))
    assert [(fingerprint(part), part.task, part[0].image.tolist()) for part in parts] == expected
    assert parts[0].image_size(0) == (12, 16)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_file_in_an_archive_can_be_named(tmp_path, packing):
    label_table(tmp_path / "data")
    archive = pack(tmp_path / "data", packing)
    assert contents(open_dataset(f"{archive}/packed/labels.csv")) == contents(open_dataset(tmp_path / "data"))
    with pytest.raises(DataError, match=r"does not exist.*labels\.csv"):
        open_dataset(f"{archive}/packed/label.csv")


@pytest.mark.parametrize("packing", PACKINGS)
def test_check_pack_and_listing_take_an_archive(tmp_path, packing):
    folder = make_classes(tmp_path / "data")
    archive = pack(folder, packing)
    check_data(archive)
    pack_dataset(archive, tmp_path / "out")
    assert contents(open_dataset(tmp_path / "out")) == contents(open_dataset(folder))
    assert [path.read_bytes() for path in find_images(archive)] == [path.read_bytes() for path in find_images(folder)]


@pytest.mark.parametrize("writer", [write_zip, write_tar])
@pytest.mark.parametrize("spelling", ["./{}/{}", "top\\{}\\{}", "./top//{}/./{}"])
def test_names_as_other_systems_write_them(tmp_path, writer, spelling):
    files = {spelling.format(name, "1.png"): PHOTO for name in ("cat", "dog")}
    litter = {"__MACOSX/top/cat/._1.png": b"\0\5", ".DS_Store": b"", "._top": b""}
    data = open_dataset(writer(tmp_path / "download", files | litter))
    assert contents(data) == [("cat/1.png", "cat"), ("dog/1.png", "dog")]


@pytest.mark.parametrize("encoding", ["utf-8", "cp437", "gbk"])
def test_zip_names_that_are_not_flagged_as_utf8(tmp_path, encoding):
    written = "café/1.png".encode(encoding)
    info = zipfile.ZipInfo("x" * len(written))
    if encoding == "gbk":
        field = b"\1" + zlib.crc32(written).to_bytes(4, "little") + "café/1.png".encode()
        info.extra = b"up" + len(field).to_bytes(2, "little") + field
    path = write_zip(tmp_path / "a.zip", {info: PHOTO, "tea/1.png": PHOTO})
    path.write_bytes(path.read_bytes().replace(b"x" * len(written), written))
    assert open_dataset(path).classes == ["café", "tea"]


def test_a_table_finds_a_name_that_macos_decomposed(tmp_path):
    files = {"e\u0301.png": PHOTO, "b.png": PHOTO, "labels.csv": "path,label\né.png,a\nb.png,b"}
    assert open_dataset(write_zip(tmp_path / "a.zip", files)).encoded(1) == PHOTO


@pytest.mark.parametrize("writer", [write_zip, write_tar])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *((name, "leaves the archive") for name in ("../1.png", "a/../../1.png", "/tmp/1.png", "..\\1", "C:\\1.png")),
        *((name, "holds another archive") for name in ("more.zip", "a/more.TAR", "more.tar.gz")),
        ("a/" * 101 + "1.png", "100 levels"),
        ("cat/1.png/2.png", "both a file and a folder"),
    ],
)
def test_members_that_are_refused(tmp_path, writer, name, cause):
    with pytest.raises(DataError, match=cause):
        open_dataset(writer(tmp_path / "a", {"cat/1.png": PHOTO, name: PHOTO}))


@pytest.mark.parametrize(
    ("kind", "cause"), [(tarfile.SYMTYPE, "a link"), (tarfile.LNKTYPE, "a link"), (tarfile.FIFOTYPE, "not a plain")]
)
def test_a_tar_holds_only_files(tmp_path, kind, cause):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        info = tarfile.TarInfo("cat/1.png")
        info.type, info.linkname = kind, "2.png"
        archive.addfile(info)
    with pytest.raises(DataError, match=f"cat/1.png is {cause}"):
        open_dataset(tmp_path / "a.tar")


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("external_attr", 0o120777 << 16, "is a link"),
        ("flag_bits", 1, "is encrypted"),
        ("compress_type", 9, "another method"),
        ("file_size", 2**31 - 1, "unpacks past the limit"),
    ],
)
def test_zip_members_that_are_refused(tmp_path, field, value, cause):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("cat/1.png", PHOTO)
        setattr(archive.filelist[0], field, value)
    with pytest.raises(DataError, match=cause):
        open_dataset(tmp_path / "a.zip")


def test_a_folder_of_archives_says_to_give_one(tmp_path):
    write_zip(tmp_path / "train.zip", {"cat/1.png": PHOTO})
    with pytest.raises(DataError, match=r"Give an archive itself, such as .*train\.zip"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("kind", [tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_a_header_that_claims_a_huge_size_is_not_read(tmp_path, kind):
    info = tarfile.TarInfo("a")
    info.type, info.size = kind, 2**50
    (tmp_path / "a.tar").write_bytes(info.tobuf(tarfile.GNU_FORMAT) + bytes(10240))
    with pytest.raises(DataError, match="header is past the limit"):
        open_dataset(tmp_path / "a.tar")


def test_the_number_of_members_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(members, "MAX_MEMBERS", 5)
    with pytest.raises(DataError, match="limit of 5 members"):
        open_dataset(pack(make_classes(tmp_path / "data"), "tar"))


@pytest.mark.parametrize("name", ["a.tar.gz", "a.tgz", "a.tar.bz2", "a.tar.xz", "a.tar"])
def test_a_compressed_tar_says_what_to_do(tmp_path, name):
    with tarfile.open(tmp_path / name, "w:" + {"z2": "bz2", "xz": "xz"}.get(name[-2:], "gz")) as archive:
        archive.add(make_classes(tmp_path / "data"), "data")
    with pytest.raises(DataError, match=r"compressed tar.*tar -xf.*tar -cf"):
        open_dataset(tmp_path / name)


@pytest.mark.parametrize("writer", [write_zip, write_tar])
@pytest.mark.parametrize("length", [0, 700, 1536, 1700, 3072])
def test_an_archive_that_is_cut_short_loses_nothing_silently(tmp_path, writer, length):
    path = tmp_path / f"a.{writer.__name__[-3:]}"
    writer(path, {f"{name}/{file}": PHOTO for name in "ab" for file in NAMES})
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(DataError, match="damaged or cut short"):
        open_dataset(path)


@pytest.mark.parametrize("packing", ["zip", "stored.zip"])
def test_a_damaged_member_is_named_and_can_be_skipped(tmp_path, packing):
    path = pack(make_classes(tmp_path / "data"), packing)
    content = bytearray(path.read_bytes())
    content[content.index(b"cat/cat2.png") + 200] ^= 1
    path.write_bytes(content)
    sound, skipped = screen(open_dataset(path), "skip")
    assert len(sound) == 9 and "packed/cat/cat2.png: Its bytes in the archive are damaged" in skipped[0].reason


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_replaced_archive_is_noticed(tmp_path, packing):
    folder = make_classes(tmp_path / "data")
    old = open_dataset(pack(folder, packing))
    before = fingerprint(old)
    (folder / "cat/cat0.png").write_bytes(PHOTO)
    new = open_dataset(pack(folder, packing))
    assert new.stamp(0) != old.stamp(0) and before != fingerprint(new) == fingerprint(open_dataset(folder))
    with pytest.raises(DataError, match="changed while it was open"):
        old.encoded(0)


@pytest.mark.parametrize("packing", PACKINGS)
def test_any_range_of_a_member_from_several_threads(tmp_path, packing):
    draw = random.Random(0)
    content = draw.randbytes(300_000).hex().encode() + bytes(400_000)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/big").write_bytes(content)
    path = through_archive(pack(tmp_path / "data", packing)) / "packed/big"
    spans = [(draw.randrange(len(content) + 9), draw.randrange(200_000)) for _ in range(60)]
    expected = [content[start : start + count] for start, count in spans]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(FileRanges(path).read, *zip(*spans, strict=True))) == expected
    with path.open("rb") as file:
        assert [(file.seek(start), file.read(count))[1] for start, count in spans] == expected
    assert path.read_bytes() == content and path.stat().st_size == len(content)
