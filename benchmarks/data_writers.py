"""The same labelled photos in each data format. A writer takes a new folder and returns the path to open."""

import io
import json
import os
import tarfile
import zipfile
from functools import partial
from pathlib import Path

CLASSES = 100
SHARD_SAMPLES = 10_000
_LINKS_A_FILE = 10_000


class Photos:
    """`count` samples that take turns among some encoded images. Sample n has the class n % CLASSES."""

    def __init__(self, encoded, count):
        self.encoded, self.count = encoded, count

    def __iter__(self):
        return ((number, number % CLASSES, self.encoded[number % len(self.encoded)]) for number in range(self.count))

    def save(self, root, name):
        """Repeats of an image are hard links, so that a million take little space."""
        firsts = {}
        for number, label, content in self:
            path = root / name.format(number=number, label=label)
            path.parent.mkdir(parents=True, exist_ok=True)
            first = firsts.setdefault((number % len(self.encoded), number // _LINKS_A_FILE), path)
            path.write_bytes(content) if first is path else os.link(first, path)
        return root


def folder(root, photos):
    return photos.save(root, "class{label}/{number}.jpg")


def table(root, photos):
    rows = (f"images/{number}.jpg,class{label}\n" for number, label, _ in photos)
    (photos.save(root, "images/{number}.jpg") / "labels.csv").write_text("path,label\n" + "".join(rows))
    return root


def competition(root, photos):
    rows = (f"{number},class{label}\n" for number, label, _ in photos)
    (photos.save(root, "train_images/{number}.jpg") / "train.csv").write_text("id,label\n" + "".join(rows))
    return root


def one_hot(root, photos):
    header = ",".join(["filename", *(f"class{label}" for label in range(CLASSES))])
    rows = (f"{number}.jpg{',0' * label},1{',0' * (CLASSES - 1 - label)}" for number, label, _ in photos)
    (photos.save(root, "train/{number}.jpg") / "train/_classes.csv").write_text("\n".join([header, *rows]))
    return root


def path_list(root, photos):
    (photos.save(root, "train/{number}.jpg") / "meta").mkdir()
    (root / "meta/train.txt").write_text("".join(f"{number}.jpg {label}\n" for number, label, _ in photos))
    return root


def box_table(root, photos):
    rows = (f"images/{number}.jpg,class{label},1,2,5,6\n" for number, label, _ in photos)
    (photos.save(root, "images/{number}.jpg") / "boxes.csv").write_text(
        "path,label,xmin,ymin,xmax,ymax\n" + "".join(rows)
    )
    return root


def coco(root, photos):
    document = {
        "images": [{"id": number, "file_name": f"{number}.jpg", "width": 8, "height": 8} for number, _, _ in photos],
        "annotations": [{"id": n, "image_id": n, "category_id": label, "bbox": [1, 2, 4, 4]} for n, label, _ in photos],
        "categories": [{"id": label, "name": f"class{label}"} for label in range(CLASSES)],
    }
    (photos.save(root, "images/{number}.jpg") / "boxes.json").write_text(json.dumps(document))
    return root


def voc(root, photos):
    (photos.save(root, "JPEGImages/{number}.jpg") / "Annotations").mkdir()
    box = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>5</xmax><ymax>6</ymax></bndbox>"
    texts = [f"<annotation><object><name>class{n}</name>{box}</object></annotation>".encode() for n in range(CLASSES)]
    return Photos(texts, photos.count).save(root, "Annotations/{number}.xml")


def yolo(root, photos):
    (photos.save(root, "images/{number}.jpg") / "classes.txt").write_text("".join(f"c{n}\n" for n in range(CLASSES)))
    rows = [f"{label} 0.4 0.5 0.5 0.5\n".encode() for label in range(CLASSES)]
    return Photos(rows, photos.count).save(root, "labels/{number}.txt")


def tsv(root, photos):
    from visgraft.data import pack_dataset

    pack_dataset(folder(root / "loose", photos), root / "packed")
    return root / "packed"


def parquet(root, photos, shard_samples=SHARD_SAMPLES, row_group_size=100, **options):
    """By default as most of the Hub is: Snappy, with a dictionary for each 100 rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    features = {
        "image": {"_type": "Image"},
        "label": {"_type": "ClassLabel", "names": [f"c{n}" for n in range(CLASSES)]},
    }
    columns = {"image": pa.struct({"bytes": pa.binary(), "path": pa.string()}), "label": pa.int64()}
    schema = pa.schema(columns, {"huggingface": json.dumps({"info": {"features": features}})})
    # A dictionary would store equal images once. Decoders ignore what follows an image's end.
    rows = [{"image": {"bytes": b"%b%d" % (jpeg, n), "path": f"{n}.jpg"}, "label": label} for n, label, jpeg in photos]
    starts = range(0, len(rows), shard_samples)
    for number, start in enumerate(starts):
        shard = pa.Table.from_pylist(rows[start : start + shard_samples], schema)
        pq.write_table(shard, root / f"train-{number:05}-of-{len(starts):05}.parquet", row_group_size, **options)
    return root


def webdataset(root, photos, shard_samples=SHARD_SAMPLES):
    samples = list(photos)
    for start in range(0, len(samples), shard_samples):
        members = (
            member
            for number, label, content in samples[start : start + shard_samples]
            for member in ((f"{number:08}.jpg", content), (f"{number:08}.cls", b"%d" % label))
        )
        _write_tar(root / f"train-{start // shard_samples:06}.tar", members)
    return root


def tar(root, photos):
    return _write_tar(root / "data.tar", ((f"class{label}/{number}.jpg", jpeg) for number, label, jpeg in photos))


def zip_file(root, photos, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(root / "data.zip", "w", method) as archive:
        for number, label, content in photos:
            archive.writestr(f"class{label}/{number}.jpg", content)
    return root / "data.zip"


def _write_tar(path: Path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


WRITERS = {each.__name__: each for each in (folder, table, box_table, coco, voc, yolo, tsv, parquet, webdataset, tar)}
WRITERS |= {"zip": zip_file, "competition": competition, "one_hot": one_hot, "path_list": path_list}

# Ways to store the same photos, whose epochs are compared with those from loose files.
CONTAINERS = {
    "folder": folder,
    "tar": tar,
    "zip, stored": partial(zip_file, method=zipfile.ZIP_STORED),
    "zip, deflated": zip_file,
    "webdataset": partial(webdataset, shard_samples=10**9),
    "parquet, snappy, 100 rows a group": partial(parquet, shard_samples=10**9),
    "parquet, snappy, one group": partial(parquet, shard_samples=10**9, row_group_size=10**6),
    "parquet, plain, one group": partial(parquet, shard_samples=10**9, row_group_size=10**6, compression="none"),
    "parquet, zstd, one group": partial(parquet, shard_samples=10**9, row_group_size=10**6, compression="zstd"),
}
