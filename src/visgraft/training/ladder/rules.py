"""Whether the next stage promises enough to pay for itself. docs/recipe.md gives the reasons."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from visgraft.training.ladder.figures import Merits, sure_gain

WORDS = {
    "head": "the head",
    "last_blocks": "the last blocks",
    "resolution": "a higher resolution",
    "all_layers": "every layer",
    "all_images": "with all images",
}
# The gain that a stage must promise on a CPU. An accelerator asks for a fraction of it.
_PRICES = {"last_blocks": 0.01, "resolution": 0.03, "all_layers": 0.02}
_ON_AN_ACCELERATOR = 0.2
# The share of the remaining error that a stage may remove. Tuning finds little where the last layer's features suit.
_WHERE_FEATURES_SUIT, _WHERE_THEY_DO_NOT, _BY_RESOLUTION, _BY_ALL_LAYERS = 1 / 10, 1 / 3, 1 / 4, 1 / 2
# Nothing tells how much of an error in the user's units could go.
_HEADROOM_OF_AN_ERROR = 0.3
_SMALLEST_FOLD = 16
# Below this, one image is over two points, and a lead of one standard error is too often luck.
_SMALL_FOLD = 50


@dataclass(frozen=True)
class Trial:
    """A stage that has ended.

    Attributes:
        figure: The metric on training images that the model had not seen.
        on_fold: The merits on the held-out images, and `on_all` those of a head on all, each group left out in turn.
        shift: How much it surely gained over the model's own head, which shows features that do not suit the images.
    """

    stage: str
    size: tuple[int, int]
    step: int
    is_kept: bool
    figure: float | None = None
    pooling: str = "own"
    on_fold: Merits | None = None
    on_all: Merits | None = None
    own_on_fold: Merits | None = None
    shift: float = 0.0

    def in_summary(self) -> dict[str, object]:
        return {
            "stage": self.stage, "image_size": list(self.size), "pooling": self.pooling, "step": self.step,
            "held_out": self.figure, "kept": self.is_kept,
        }  # fmt: skip


@dataclass(frozen=True)
class Standing:
    """What the rules know. `has_more_images` says that tuning would see images which the head has not.

    `effective_size` is the metric's `effective_count` of the held-out images, if that is not their number.
    """

    trials: Sequence[Trial]
    higher_is_better: bool
    fold_size: int
    has_more_images: bool
    has_larger_images: bool
    is_accelerated: bool
    effective_size: float | None = None

    @property
    def best(self) -> Trial:
        return [each for each in self.trials if each.is_kept][-1]

    @property
    def headroom(self) -> float:
        figure = self.best.figure
        assert figure is not None
        return 1 - figure if self.higher_is_better and 0 <= figure <= 1 else _HEADROOM_OF_AN_ERROR

    def objection(self, stage: str) -> str | None:
        """Why the stage is not worth running, or None if it is."""
        if self.fold_size < _SMALLEST_FOLD:
            return "there are too few images to measure a gain"
        if stage == "resolution" and not self.has_larger_images:
            return "the images or the model allow no larger input"
        discount = _ON_AN_ACCELERATOR if self.is_accelerated else 1
        # About the standard error of a difference between two models on the held-out images.
        noise = 0.0 if stage == "resolution" else math.sqrt(self.headroom / 2 / (self.effective_size or self.fold_size))
        noise *= 2 if self.fold_size < _SMALL_FOLD else 1
        promise, by_headroom = self._promise(stage)
        if promise >= discount * max(_PRICES[stage], noise):
            return None
        if promise >= discount * _PRICES[stage]:
            return f"a gain would not show on {self.fold_size} held-out images"
        return "too little is left to gain" if by_headroom else "changing the features has gained too little"

    def _promise(self, stage: str) -> tuple[float, bool]:
        """The gain to expect, and whether it is the remaining error that bounds it."""
        shift = max(each.shift for each in self.trials)
        if stage == "resolution":
            return self.headroom * _BY_RESOLUTION, True
        has_tuned = any(each.stage == "last_blocks" for each in self.trials)
        if stage == "all_layers" and has_tuned:
            return min(self.headroom * _BY_ALL_LAYERS, shift), self.headroom * _BY_ALL_LAYERS <= shift
        # A head that is often wrong shows as much by itself.
        is_unsuited = shift > 0 or self.has_more_images or self.headroom > 2 * _WHERE_FEATURES_SUIT
        share = _WHERE_THEY_DO_NOT if is_unsuited else _WHERE_FEATURES_SUIT
        return max(self.headroom * share, min(shift, self.headroom)), True


def shift_of(new: Merits, own: Merits) -> float:
    return max(sure_gain(new, own), 0.0)
