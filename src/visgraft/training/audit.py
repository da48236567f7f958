"""`visgraft data audit`: ranks a dataset's labels by how much heads that have not seen them disagree."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from visgraft.config.request import Request
from visgraft.core.console import log
from visgraft.core.errors import ConfigError, DataError, ModelError
from visgraft.core.figures import counted
from visgraft.core.outputs import Output
from visgraft.core.rng import permutation
from visgraft.core.world import World, setup
from visgraft.data.dataset import Dataset
from visgraft.data.formats.csv_out import write_csv
from visgraft.data.open import open_dataset, require_something_to_learn
from visgraft.data.screening import check_images
from visgraft.data.views import Subset
from visgraft.report.markup import join, note
from visgraft.report.page import html_page
from visgraft.report.pictures import draw_gallery, thumbnail
from visgraft.tasks.doubts import Auditor, Doubts
from visgraft.tasks.evaluate import truth_rows
from visgraft.tasks.presenter import DIGITS
from visgraft.tasks.table import TASKS, task_named
from visgraft.training.assemble import Loaders, prepared, spec_of, use_bf16
from visgraft.training.head_fit import MOST_SAMPLES, fit_head, groups_of
from visgraft.training.inputs import Inputs
from visgraft.training.ladder.heads import run_backbone
from visgraft.training.ladder.models import Built
from visgraft.training.start import first_model

Indices = NDArray[np.intp]

COLUMNS = ("path", "label", "suggested", "score")
_PICTURES = 120
# A block holds at least this many images of a class, or all of them, or none.
_KEPT_TOGETHER = 20


@dataclass(frozen=True)
class Judge:
    """A frozen model, with what its task makes of a head on it."""

    built: Built
    loaders: Loaders
    auditor: Auditor

    @classmethod
    def for_data(cls, dataset: Dataset, request: Request, world: World, trust_code: bool = False) -> "Judge":
        """With the model that a run would start from."""
        auditor, task, settings = _auditor_for(dataset), task_named(dataset.task), request.settings
        checked = check_images(dataset, settings.data.on_error, workers=settings.workers, world=world)
        require_something_to_learn(checked.dataset)
        inputs = Inputs((checked, checked), is_divided=False)
        request = request.with_defaults({"task": task.name, "cpu_bf16": settings.model.pretrained})
        request = task.recipe.choose_model(request, checked.dataset, world, has_own_weights=False)
        grafted = first_model(request, None, inputs, trust_code)
        use_bf16(request.settings, world)
        objective = prepared(spec_of(grafted, inputs), grafted.module, request.settings, inputs, world)
        head = objective.head(grafted.module, objective.framing.example(world.device))
        if head is None or not head.has_bias:
            raise ModelError(f"{grafted.name} has no linear head with a bias, which an audit needs. Use another model.")
        log.info(
            "Auditing %s with %s at %dx%d on %s (%s).", counted(len(inputs.train), "image"), grafted.name,
            *grafted.preprocessing.size, world.device.type, world.precision,
        )  # fmt: skip
        return cls(Built(grafted.module, objective), Loaders(request.settings, inputs, world), auditor)

    def features(self, images: Dataset) -> list[Tensor]:
        """The head's own input, then the means of earlier stages, if the model has any."""
        loaders = self.loaders
        loader = loaders.in_order(images, self.built.objective.framing, "off")
        features = run_backbone(self.built, loader, loaders.world, not loaders.config.model.own_head, None)
        return list(features.of_kind("mean"))

    def doubts(self, features: list[Tensor], truth: NDArray[np.generic]) -> Doubts:
        """Near-copies are left out together, or they would vouch for each other."""
        objective, world = self.built.objective, self.loaders.world
        groups = groups_of(features, truth, world, wide=True)
        # Earlier stages find many more wrong labels where the last suits the images less, but fewer among a few photos.
        heads = (fit_head(objective, features[:count], truth, groups, world) for count in sorted({1, len(features)}))
        judged = (self.auditor.doubts(head, truth, groups, objective.spec.classes) for head in heads)
        return min(judged, key=lambda each: each.loss)


def write_audit(
    data: str, val: str | None, request: Request, path: Path, *, trust_code: bool = False, overwrite: bool = False
) -> tuple[int, Path]:
    """Write the table and the page beside it. Returns the number of rows, and the page.

    `data` and `val` are as the user typed them, which the rows' paths then are too.
    """
    settings = request.settings
    if path.suffix.lower() != ".csv":
        raise ConfigError(f"cannot write an audit to {path}. Give --out a file that ends in .csv.")
    world = setup(settings.seed or 0, settings.device, settings.precision)
    dataset = open_dataset([data, val] if val else data, task=settings.task, **settings.data.columns())
    table, page = (
        Output(each, "data audit", inputs=dataset.paths(), overwrite=overwrite)
        for each in (path, path.with_suffix(".html"))
    )
    judge = Judge.for_data(dataset, request, world, trust_code)
    images, doubts = judge.loaders.inputs.train, _of_every_image(judge)
    order = np.argsort(-doubts.scores, kind="stable").tolist()

    def row(at: int) -> list[object]:
        return [images.full_name(at), doubts.labels[at], doubts.suggested[at], round(float(doubts.scores[at]), DIGITS)]

    def write() -> None:
        write_csv(table, COLUMNS, map(row, order))
        with page.writing() as partial:
            partial.write_text(_page(images, doubts, order[:_PICTURES], judge.auditor), encoding="utf-8")

    world.on_main(write)
    return len(order), page.path


def blocks_of(strata: NDArray[np.int64], seed: int, most: int = MOST_SAMPLES) -> Iterator[Indices]:
    """Parts of about `most` images at the most, each of which is audited alone. Large classes are spread over all."""
    order = permutation(seed, 0, len(strata), "audit blocks")
    _, kinds, sizes = np.unique(strata[order], return_inverse=True, return_counts=True)
    ranks = np.argsort(np.argsort(kinds, kind="stable")) - (sizes.cumsum() - sizes)[kinds]
    runs = np.maximum(sizes // _KEPT_TOGETHER, 1)[kinds]
    # Each run of a class has a place from 0 to 1. The places of a class are evenly apart, and start at random.
    starts = permutation(seed, 0, len(sizes), "audit classes") / len(sizes)
    places = (ranks % runs + starts[kinds]) / runs
    cuts = [each[0] for each in np.array_split(np.sort(places), -(-len(strata) // most))]
    blocks = np.searchsorted(cuts, places, side="right")
    return (np.sort(order[blocks == block]) for block in np.unique(blocks))


def _auditor_for(dataset: Dataset) -> Auditor:
    require_something_to_learn(dataset)
    if auditor := task_named(dataset.task).auditor:
        return auditor
    assert dataset.truth is not None
    known = ", ".join(name for name, task in TASKS.items() if task.auditor)
    raise DataError(
        f"{dataset.source} has {dataset.truth.noun} (the task {dataset.task}), which cannot be audited. "
        f"An audit serves the tasks {known}. `visgraft data check` finds what is malformed."
    )


def _of_every_image(judge: Judge) -> Doubts:
    inputs, world = judge.loaders.inputs, judge.loaders.world
    truth = inputs.train.truth
    assert truth is not None
    # Equal files with equal labels are judged as one, since a group of near-copies has a limit to its size.
    firsts: dict[object, int] = {}
    contents = inputs.checked[0].found.contents.tolist()
    judged_as = [firsts.setdefault((content, truth.text(at)), at) for at, content in enumerate(contents)]
    distinct = np.unique(judged_as)
    strata = truth.select(distinct).strata()
    found: dict[int, tuple[str | float, str | float, float]] = {}
    for block in blocks_of(np.zeros(len(distinct), np.int64) if strata is None else strata, world.seed):
        doubts = _of_block(judge, Subset(inputs.train, distinct[block]))
        entries = zip(doubts.labels, doubts.suggested, doubts.scores.tolist(), strict=True)
        found.update(zip(distinct[block].tolist(), entries, strict=True))
    labels, suggested, scores = zip(*(found[at] for at in judged_as), strict=True)
    return Doubts(labels, suggested, np.array(scores))


def _of_block(judge: Judge, block: Dataset) -> Doubts:
    features = judge.features(block)
    return judge.loaders.world.on_main(lambda: judge.doubts(features, truth_rows(block)))


def _page(images: Dataset, doubts: Doubts, shown: list[int], auditor: Auditor) -> str:
    def facts(at: int) -> list[tuple[str, str]]:
        label, suggested = (str(cells[at]) or "nothing" for cells in (doubts.labels, doubts.suggested))
        return [("labelled", label), ("suggested", suggested), ("score", f"{doubts.scores[at]:.3f}")]

    pictures = [replace(thumbnail(images, at, facts(at)), key=images.full_name(at)) for at in shown]
    caption = f"The first {len(shown):,} of {counted(len(images), 'image')}, the likeliest wrong label first."
    return html_page(
        "Audit of labels", [note(images.source)], join([note(f"{caption} {auditor.meaning}"), draw_gallery(pictures)])
    )
