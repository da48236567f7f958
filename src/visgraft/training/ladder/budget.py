"""What a time limit leaves a ladder, judged by how long its first pass took."""

import math
from dataclasses import dataclass

from visgraft.training.clock import MARGIN, Clock
from visgraft.training.ladder.models import Size
from visgraft.training.ladder.state import LadderState
from visgraft.training.loop import Loop

NO_TIME = "the time limit leaves too little"
# A stage that cannot take this share of its steps is left out, and the last one gets the other share of the time.
_LEAST_STEPS, _FOR_ALL_IMAGES = 0.25, 0.2
# Testing a flip and timing a few steps take as long as a pass over this many images: for a tail, and for a whole model.
_TRIAL_OF_A_TAIL, _TRIAL = 100, 500


@dataclass(frozen=True)
class Budget:
    """Without a limit it allows everything. The first pass was over that many `images`."""

    clock: Clock
    state: LadderState
    images: int

    def reserve(self, size: Size) -> float:
        """The seconds that ending the run takes, with a model of that input or the best so far."""
        assert self.state.best
        return self.state.seconds["ending"] * max(self._scale(size), self._scale(self.state.best.size), 1) * MARGIN

    def allows_a_pass(self, size: Size, images: int | None = None) -> bool:
        return self._allows(images or self.images, size)

    def allows_a_trial(self, size: Size, *, is_cached: bool) -> bool:
        """Whether there is time even to find out how long a stage would take."""
        return self._allows(_TRIAL_OF_A_TAIL if is_cached else _TRIAL, size)

    def fit(self, loop: Loop, size: Size, *, is_last: bool) -> bool:
        """Shortens the stage to the time. False if that leaves too little of it."""
        planned = loop.span.steps
        loop.fit_to_clock(self.reserve(size), 1.0 if is_last else 1 - _FOR_ALL_IMAGES)
        return loop.span.steps >= _LEAST_STEPS * planned

    def _allows(self, images: int, size: Size) -> bool:
        seconds = self.state.seconds["pass"] * images / self.images * self._scale(size) * MARGIN
        return seconds + self.reserve(size) <= self.clock.left()

    def _scale(self, size: Size) -> float:
        return math.prod(size) / math.prod(self.state.trials[0].size)
