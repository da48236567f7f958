"""Detection against plain transformers, and our own detector against DETR.

    python benchmarks/detection.py train DATA/bccd [--together] [--keep DIR]
    python benchmarks/detection.py everyday DATA/coco
    python benchmarks/detection.py predict DATA/bccd/JPEGImages --keep DIR
    python benchmarks/detection.py evaluate DATA/coco/annotations/instances_val2017.json

`train` runs visgraft's defaults and a plain DETR recipe (frozen backbone, 288x384, 6 epochs, no augmentation) on the
train and val splits. Each is a fresh process, timed from start to end. `--together` runs the two at once, on one thread
each. `everyday` sets the defaults beside our own fine-tune of DETR. `predict` times the run that `train` left in
`--keep` beside DETR at 480 pixels. `evaluate` scores the pretrained DETR both ways.
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from measure import medians, show

MODEL = "facebook/detr-resnet-50"
PLAIN_BATCH = 4


def timed(words: list[Any], one_thread: bool = False) -> tuple[str, float]:
    """What a Python command prints, and its seconds."""
    environment = os.environ | ({"OMP_NUM_THREADS": "1"} if one_thread else {})
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, words)], env=environment, stdout=subprocess.PIPE, check=True)
    return done.stdout.decode(), time.perf_counter() - start


def plain_scores(model: Any, processor: Any, truth: dict[str, Any], photos: Any) -> dict[str, float]:
    """transformers' processor with pycocotools, one image at a time. `photos` follow the order of truth["images"]."""
    import torch
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    found = []
    for entry, photo in zip(truth["images"], photos, strict=True):
        with torch.no_grad():
            output = model.eval()(**processor(photo, return_tensors="pt"))
        (result,) = processor.post_process_object_detection(output, 0.0, [(entry["height"], entry["width"])])
        for score, label, (x1, y1, x2, y2) in zip(
            *(result[key].tolist() for key in ("scores", "labels", "boxes")), strict=True
        ):
            found.append(
                {"image_id": entry["id"], "category_id": label, "score": score, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            )
    with contextlib.redirect_stdout(io.StringIO()):
        index = COCO()
        index.dataset = {"info": {}} | truth
        index.createIndex()
        scorer = COCOeval(index, index.loadRes(found), "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return {"ap": scorer.stats[0], "ap50": scorer.stats[1]}


def coco_boxes(sample: Any) -> list[dict[str, Any]]:
    return [
        {"category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
        for label, (x1, y1, x2, y2) in zip(sample.box_labels.tolist(), sample.boxes.tolist(), strict=True)
    ]


def plain_train(data: Path, epochs: int, seed: int) -> dict[str, float]:
    import torch
    import transformers

    import visgraft

    torch.manual_seed(seed)
    train, val = (visgraft.open_dataset(data, split) for split in ("train", "val"))
    processor = transformers.AutoImageProcessor.from_pretrained(MODEL, size={"height": 288, "width": 384})
    model = transformers.AutoModelForObjectDetection.from_pretrained(
        MODEL, id2label=dict(enumerate(train.classes)), ignore_mismatched_sizes=True
    )
    model.model.freeze_backbone()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, weight_decay=1e-4)
    model.train()
    for _ in range(epochs):
        for indices in torch.randperm(len(train)).split(PLAIN_BATCH):
            samples = [train[index] for index in indices.tolist()]
            annotations = [{"image_id": 0, "annotations": coco_boxes(sample)} for sample in samples]
            model(
                **processor([sample.image for sample in samples], annotations=annotations, return_tensors="pt")
            ).loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 0.1)
            optimizer.step()
            optimizer.zero_grad()
    samples = list(val)
    boxes = [box | {"image_id": number} for number, sample in enumerate(samples) for box in coco_boxes(sample)]
    truth = {
        "images": [
            {"id": n, "height": len(each.image), "width": each.image.shape[1]} for n, each in enumerate(samples)
        ],
        "annotations": [box | {"id": number} for number, box in enumerate(boxes, 1)],
        "categories": [{"id": label} for label in range(len(val.classes))],
    }
    return plain_scores(model, processor, truth, (sample.image for sample in samples))


def plain_evaluate(data: Path, side: int) -> dict[str, float]:
    import transformers
    from PIL import Image

    size = {"shortest_edge": side, "longest_edge": side * 5 // 3}
    processor = transformers.AutoImageProcessor.from_pretrained(MODEL, size=size)
    model = transformers.AutoModelForObjectDetection.from_pretrained(MODEL)
    truth, files = json.loads(data.read_bytes()), {path.name: path for path in data.parent.parent.rglob("*.jpg")}
    photos = (Image.open(files[entry["file_name"]]).convert("RGB") for entry in truth["images"])
    return plain_scores(model, processor, truth, photos)


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    plain = [__file__, arguments.job, arguments.data, "--plain-only", "--seed", arguments.seed]
    ours = ["-m", "visgraft", arguments.job]
    if arguments.job == "train":
        epochs = [] if arguments.epochs is None else ["--epochs", arguments.epochs]
        plain += epochs
        ours += [arguments.data, "--out", folder, "--seed", arguments.seed, "--device", "cpu", *epochs]
    else:
        plain += ["--image-size", arguments.image_size]
        ours += [f"hf:{MODEL}", arguments.data, "--image-size", arguments.image_size, "--device", "cpu", "--json"]
    with ThreadPoolExecutor(2 if arguments.together else 1) as pool:
        (their_text, their_time), (our_text, our_time) = pool.map(timed, [plain, ours], [arguments.together] * 2)
    summary = folder / "summary.json"
    our_metrics = json.loads(summary.read_bytes())["metrics"] if arguments.job == "train" else json.loads(our_text)
    for name, metrics, seconds in (("plain", json.loads(their_text), their_time), ("visgraft", our_metrics, our_time)):
        print(
            f"{name:9} AP {metrics['ap']:.3f}  AP50 {metrics['ap50']:.3f}  {seconds:.0f} s  {seconds / their_time:.2f}x"
        )


def everyday(arguments: argparse.Namespace, folder: Path) -> None:
    for name, more in (("defaults", []), ("fine-tune", ["--model", f"hf:{MODEL}"])):
        out = folder / name
        _, seconds = timed(["-m", "visgraft", "train", arguments.data, "--out", out, "--seed", arguments.seed, *more])
        metrics = json.loads((out / "summary.json").read_bytes())["metrics"]
        print(f"{name:9} AP {metrics['ap']:.3f}  AP50 {metrics['ap50']:.3f}  {seconds:.0f} s", flush=True)


def predict(arguments: argparse.Namespace, folder: Path) -> None:
    import visgraft

    photos = sorted(arguments.data.glob("*.jpg"))[:40]
    predictors = {"DETR": visgraft.load(f"hf:{MODEL}", image_size=arguments.image_size), "ours": visgraft.load(folder)}
    contenders = {name: lambda _, each=each: each.predict(photos) for name, each in predictors.items()}
    show("An image, from its file to its boxes", medians(contenders, 1), "DETR", per=len(photos))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["train", "everyday", "predict", "evaluate"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--together", action="store_true", help="run both at once, on one thread each")
    parser.add_argument("--plain-only", action="store_true", help="print the plain recipe's metrics as JSON")
    parser.add_argument("--epochs", type=int, help="for both, in place of their own")
    parser.add_argument("--image-size", type=int, default=480, help="for evaluate and predict")
    parser.add_argument("--keep", type=Path, help="the folder of visgraft's run")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not arguments.plain_only:
        with tempfile.TemporaryDirectory() as folder:
            job = {"everyday": everyday, "predict": predict}.get(arguments.job, compare)
            job(arguments, arguments.keep or Path(folder, "run"))
    elif arguments.job == "train":
        print(
            json.dumps(plain_train(arguments.data, 6 if arguments.epochs is None else arguments.epochs, arguments.seed))
        )
    else:
        print(json.dumps(plain_evaluate(arguments.data, arguments.image_size)))


if __name__ == "__main__":
    main()
