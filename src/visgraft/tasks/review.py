"""Which answers a person should look at: the unsure ones, and those on images unlike the training images."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from visgraft.core.console import log
from visgraft.core.errors import ConfigError, ModelError
from visgraft.models.embedding import Recorder
from visgraft.models.review import Familiar, Risks
from visgraft.models.spec import ModelSpec

Outputs = TypeVar("Outputs")
Floats = NDArray[np.floating]

UNSURE, UNFAMILIAR = "unsure", "unfamiliar"
USUAL_MAX_ERROR = 0.02
_MOST_THRESHOLDS, _ROUNDING = 200, 2e-5
_MOST_CENTRES, _IMAGES_A_CENTRE, _ROUNDS = 256, 4, 4
# So that the model file holds no single image's features.
_SMALLEST_CLUSTER = 3
_FAMILIAR_SHARE = 0.95
# Of the least contrast of a validation image.
_BLANK = 0.2
# Another precision or machine moves a distance by less.
_LEAST_SPREAD = 1e-4


def by_confidence(confidences: Floats, is_right: NDArray[np.bool_]) -> tuple[Floats, NDArray[np.intp], Floats, Floats]:
    """Each confidence that occurs, from the highest; how many images reach it; their mistakes; and those expected."""
    order = np.argsort(-confidences, kind="stable")
    falling = confidences[order].astype(np.float64)
    ends = np.flatnonzero(np.append(np.diff(falling) != 0, True))
    return falling[ends], ends + 1, (~is_right[order]).cumsum(dtype=np.float64)[ends], (1 - falling).cumsum()[ends]


def risks_of(confidences: Floats, is_right: NDArray[np.bool_], ece: float | None = None) -> Risks:
    thresholds, counts, mistakes, expected = (each[::-1] for each in by_confidence(confidences, is_right))
    # A threshold that stops just short of a mistake looks better than it is, so the next one is counted too, or as much
    # of it as the confidences expect.
    errors = (mistakes + expected.clip(0, 1)) / (counts + 1)
    pays = np.flatnonzero(errors < np.minimum.accumulate(np.append(np.inf, errors[:-1])))
    kept = pays[np.unique(np.linspace(0, len(pays) - 1, _MOST_THRESHOLDS).astype(np.intp))]
    rounded = ((np.floor(thresholds[kept] * 1e5 - 1) / 1e5).clip(0, 1), np.ceil(errors[kept] * 1e6) / 1e6)
    gap = round(_gap(confidences, is_right), 6)
    return Risks(tuple(rounded[0].tolist()), tuple(rounded[1].tolist()), len(confidences), gap, ece)


def is_fitted_on(risks: Risks, confidences: Floats, is_right: NDArray[np.bool_]) -> bool:
    return risks.images == len(confidences) and abs(_gap(confidences, is_right) - risks.gap) < _ROUNDING


def _gap(confidences: Floats, is_right: NDArray[np.bool_]) -> float:
    return float(confidences.mean(dtype=np.float64) - is_right.mean())


def threshold_for(risks: Risks, max_error: float) -> float | None:
    """The least confidence that keeps the error under `max_error`, or None if no confidence did."""
    found = next((at for at, error in zip(risks.thresholds, risks.errors, strict=True) if error <= max_error), None)
    if found is None:
        return None
    if not can_show(risks, max_error):  # Then each answer must keep to it by its own confidence.
        return 1 - max_error if risks.errors[0] <= max_error else max(found, 1 - max_error)
    # Where no validation image was unsure, a lower confidence than theirs may do as well.
    return min(found, 1 - max_error) if risks.errors[0] <= max_error else found


def can_show(risks: Risks, max_error: float) -> bool:
    """Whether there were enough validation images for one mistake among them to be within the limit."""
    return (risks.images + 1) * max_error >= 1


def centres_of(features: Tensor, classes: int) -> Tensor:
    """By k-means on their directions, rounded as the model file holds them."""
    rows = F.normalize(features.double(), dim=1)
    count = min(max(len(rows) // _IMAGES_A_CENTRE, 1), max(_MOST_CENTRES, classes))
    centres = rows[torch.linspace(0, len(rows) - 1, count).long()]
    for round_ in range(_ROUNDS):
        nearest = (rows @ centres.T).argmax(dim=1)
        sizes = nearest.bincount(minlength=len(centres))
        least = min(_SMALLEST_CLUSTER if round_ >= _ROUNDS - 2 else 1, int(sizes.max()))
        centres = F.normalize(torch.zeros_like(centres).index_add_(0, nearest, rows), dim=1)[sizes >= least]
    return centres.half().float()


def distances_from(centres: Tensor, features: Tensor) -> Tensor:
    """Half the squared distance of each image's direction from the nearest centre: one less the cosine."""
    if features.shape[1] != centres.shape[1]:
        raise ModelError(
            f"the model gives {features.shape[1]} features, and its file knows the training images by "
            f"{centres.shape[1]}. Use the model as it was trained, or leave out --review."
        )
    return 1 - (F.normalize(features.float().cpu(), dim=1) @ F.normalize(centres, dim=1).T).amax(dim=1)


def familiar_by(centres: Tensor, training: Floats, unseen: Mapping[str, Floats]) -> Familiar:
    """From the distances of the `training` images, and what `watching` has noted of `unseen` ones of the same kind."""
    distances = unseen["distances"]
    # A few images seldom include a far one, so their spread has a say too.
    by_spread = distances.mean() + distances.std() * (1.645 + 8 / len(distances))
    limit = max(float(by_spread), *(float(np.quantile(each, _FAMILIAR_SHARE)) for each in (training, distances)))
    typical, blank = float(np.median(distances)), float(unseen["contrasts"].min()) * _BLANK
    return Familiar.of(centres, round(typical, 6), round(max(limit, typical + _LEAST_SPREAD), 6), round(blank, 2))


def with_features(record: Recorder, forward: Callable[[], Outputs]) -> tuple[Outputs, Tensor]:
    with record() as seen:
        return forward(), seen[-1]


def watching(
    record: Recorder, centres: Tensor, forward: Callable[[], Outputs], images: Tensor
) -> tuple[Outputs, dict[str, Tensor]]:
    """A `Watch` that notes the `distances` and the `contrasts`."""
    contrasts = images.flatten(2).std(dim=2, correction=0).amax(dim=1).cpu()
    outputs, features = with_features(record, forward)
    return outputs, {"distances": distances_from(centres, features), "contrasts": contrasts}


class Reviewer:
    """`threshold` is the confidence below which an answer is unsure. It is infinite where none is enough."""

    def __init__(self, spec: ModelSpec, max_error: float | None, name: str) -> None:
        if spec.familiar is None:
            raise ModelError(
                f"{name} has no calibrated confidence and no record of what its training images look like, which "
                "--review needs. Leave out any --image-size. Or get both, for a model with one last layer, from its "
                "run or model file and its data: visgraft train DATA --model OLD --epochs 0 --out NEW"
            )
        if max_error is not None and spec.risks is None:
            raise ConfigError(f"max_error does not apply to this model, whose task is {spec.task}. Leave it out.")
        if max_error is not None and not (isinstance(max_error, Real) and 0 < max_error < 1):
            raise ConfigError(f"max_error is {max_error!r}. Give a share between 0 and 1, such as 0.02 for 2%.")
        self.max_error = max_error or USUAL_MAX_ERROR
        self._familiar, self.centres = spec.familiar, spec.familiar.directions()
        threshold = threshold_for(spec.risks, self.max_error) if spec.risks else 0.0
        self.threshold = np.inf if threshold is None else threshold
        if spec.risks and (threshold is None or not can_show(spec.risks, self.max_error)):
            least = max(spec.risks.errors[-1], 1 / (spec.risks.images + 1))
            log.warning(
                "the model's %d validation images cannot show an error under %g, so %s. The least that they support "
                "is --max-error %.3f. Or train with more images.", spec.risks.images, self.max_error,
                "every answer is marked" if threshold is None else "only the confidence vouches for it",
                np.ceil(least * 1000) / 1000,
            )  # fmt: skip

    def marks(self, noted: Mapping[str, Any], confidences: Floats | None) -> tuple[list[float], list[str]]:
        """Each image's novelty, which is a half at the limit and 0.05 for a typical image, and its mark."""
        # The features of a blank frame may lie anywhere.
        is_blank = np.asarray(noted["contrasts"]) < self._familiar.blank
        distances = np.where(is_blank, self._familiar.limit + 1, np.asarray(noted["distances"], np.float64))
        beyond = (distances - self._familiar.limit) / (self._familiar.limit - self._familiar.typical)
        # Unlike a sigmoid, this keeps far images apart in six digits.
        novelty = 0.5 + np.arctan(6 * beyond) / np.pi
        is_unsure = False if confidences is None else confidences.astype(np.float64) < self.threshold
        return novelty.tolist(), np.where(beyond >= 0, UNFAMILIAR, np.where(is_unsure, UNSURE, "")).tolist()


@dataclass(frozen=True)
class Reviewed:
    """A task's `result`, whose attributes it has too. `review` is "unsure", "unfamiliar" or empty."""

    result: Any
    novelty: float
    review: str

    COLUMNS = ("novelty", "review")

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "result"), name)

    def as_json(self) -> dict[str, object]:
        return self.result.as_json() | {"novelty": round(self.novelty, 6), "review": self.review}

    def as_rows(self) -> list[list[object]]:
        return [[*row, round(self.novelty, 6), self.review] for row in self.result.as_rows()]
