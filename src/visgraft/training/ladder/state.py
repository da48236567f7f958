"""All that a ladder has measured and decided. A continued run reads it back, and decides nothing twice."""

from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor

from visgraft.training.ladder.figures import Folds
from visgraft.training.ladder.models import Variant
from visgraft.training.ladder.rules import Trial
from visgraft.training.ladder.tuning import Stage


@dataclass
class LadderState:
    """What the ladder's checkpoints hold.

    Attributes:
        first: The starting weights.
        data: The fingerprint of the training data on which the best model was fitted and measured.
        ahead: The stages still to be considered, and `passed` why each that was not run was not.
        best: The model that the run would end with now, and `best_stage` the stage that tuned it, if one did.
        frozen: The first model at the size that the ladder has come to, and `other` that at its other size.
        flips: Whether the images may be flipped, once that has been tested.
        start: What the next stage tunes. It has never seen a held-out image.
        stage: The one that is training, and `loop` its state.
        seconds: Under a time limit: the time `spent`, that of the first `pass`, and that of the first model's `ending`.
    """

    first: dict[str, Tensor]
    ahead: list[str]
    frozen: Variant
    data: str
    step: int = 0
    trials: list[Trial] = field(default_factory=list)
    passed: dict[str, str] = field(default_factory=dict)
    folds: Folds | None = None
    best: Variant | None = None
    best_stage: Stage | None = None
    other: Variant | None = None
    flips: bool | None = None
    start: Variant | None = None
    stage: Stage | None = None
    loop: dict[str, Any] | None = None
    seconds: dict[str, float] = field(default_factory=dict)

    def state_dict(self) -> dict[str, Any]:
        return {name: _plain(value) for name, value in vars(self).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, trials=[Trial(**each) for each in state["trials"]], folds=Folds(**state["folds"]))
        for name in ("frozen", "best", "other", "start"):
            setattr(self, name, state[name] and Variant(**state[name]))
        for name in ("stage", "best_stage"):
            setattr(self, name, state[name] and Stage(**{**state[name], "start": Variant(**state[name]["start"])}))


def _plain(value: object) -> object:
    """Unlike `asdict`, it copies no tensor."""
    if isinstance(value, Folds | Variant | Trial | Stage):
        return {each.name: _plain(getattr(value, each.name)) for each in fields(value)}
    return [_plain(each) for each in value] if isinstance(value, list) else value
