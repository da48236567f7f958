"""How the final model did on the validation images, for each kind of task."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from visgraft.report.confusion import Labels, draw_confusion
from visgraft.report.markup import Html, bar, join, long_table, note, share
from visgraft.report.pictures import Picture, draw_gallery


@dataclass(frozen=True)
class ClassifierResults:
    """`labels` and `predicted` have one class index for each validation image."""

    labels: Labels
    predicted: Labels
    mistakes: Sequence[Picture]

    def sections(self, classes: Sequence[str]) -> dict[str, Html]:
        return {
            "Confusion": draw_confusion(classes, self.labels, self.predicted),
            "Classes": self._per_class(classes),
            "Mistakes": self._mistakes(),
        }

    def _per_class(self, classes: Sequence[str]) -> Html:
        right = self.labels[self.labels == self.predicted]
        hits, images, guesses = (
            np.bincount(each, minlength=len(classes)) for each in (right, self.labels, self.predicted)
        )
        with np.errstate(invalid="ignore"):
            precision, recall = hits / guesses, hits / images
            f1 = np.where(images > 0, 2 * hits / (images + guesses), np.nan)
        rows = [
            (classes[index], f"{images[index]:,}", share(precision[index]), share(recall[index]), bar(f1[index]))
            for index in np.argsort(f1, kind="stable")
        ]
        means = f"recall is {np.nanmean(recall):.3f} and F1 {np.nanmean(f1):.3f}"
        caption = note(f"Weakest first. Averaged over the classes that have validation images, {means}.")
        return join([caption, long_table(["Class", "Images", "Precision", "Recall", "F1"], rows)])

    def _mistakes(self) -> Html:
        wrong = np.count_nonzero(self.labels != self.predicted)
        if not wrong:
            return note("Every validation image was classified as it is labelled.")
        caption = (
            f"Wrong on {wrong:,} of {len(self.labels):,}. The most confident mistakes come first: "
            "look here for wrong labels."
        )
        return join([note(caption), draw_gallery(self.mistakes)])


@dataclass(frozen=True)
class DetectorResults:
    """`ap` and `boxes` have one entry a class. `ap` is NaN for a class with no validation box."""

    ap: Sequence[float]
    boxes: Sequence[int]
    mistakes: Sequence[Picture]
    caption: str

    def sections(self, classes: Sequence[str]) -> dict[str, Html]:
        order = np.argsort(self.ap, kind="stable")
        rows = [(classes[index], f"{self.boxes[index]:,}", bar(self.ap[index])) for index in order]
        caption = note("Weakest first. AP is COCO's, averaged over overlaps from 0.5 to 0.95.")
        return {
            "Classes": join([caption, long_table(["Class", "Boxes", "AP"], rows)]),
            "Mistakes": join([note(self.caption), draw_gallery(self.mistakes, wide=True)]),
        }
