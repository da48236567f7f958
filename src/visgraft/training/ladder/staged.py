"""What every ladder does: go on from its checkpoint, save, note each trial, and validate the model that is left."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from visgraft.config.schema import Config
from visgraft.core.console import log
from visgraft.core.figures import figure
from visgraft.models.build import Graft
from visgraft.runs.run import Run
from visgraft.runs.saved_model import SavedModel
from visgraft.tasks.explaining import Neighbours
from visgraft.tasks.own_code import OwnCodeError
from visgraft.training.assemble import prepared, spec_of
from visgraft.training.clock import Clock
from visgraft.training.conclusion import Conclusion
from visgraft.training.inputs import Inputs
from visgraft.training.ladder.models import Built, Models, Variant, copied
from visgraft.training.ladder.rules import WORDS, Trial
from visgraft.training.ladder.state import LadderState
from visgraft.training.loop import Loop, figures_of
from visgraft.training.metrics_writer import MetricsWriter
from visgraft.training.program import Outcome, Program


class Staged(Program):
    def __init__(self, config: Config, grafted: Graft, inputs: Inputs, clock: Clock) -> None:
        assert config.stages
        self.config, self._inputs, self._clock, self._world = config, inputs, clock, clock.world
        self._metric = inputs.task.metric(config.select_by)
        spec = spec_of(grafted, inputs)
        first, data = copied(grafted.module.state_dict()), inputs.fingerprints["train"]
        self._state = LadderState(first, [*config.stages[1:]], Variant(spec.to_metadata()), data)
        self._untrained = Built(grafted.module, prepared(spec, grafted.module, config, inputs, self._world))

    @abstractmethod
    def _climb(self, run: Run, writer: MetricsWriter) -> None:
        """Until `best` is the model to end with."""

    @abstractmethod
    def close(self) -> None:
        """Frees the caches."""

    @property
    def extent(self) -> str:
        return "the head, then more while it pays," if self._state.ahead else "the head"

    def finish(self, run: Run, on_resume: Callable[[int], bool]) -> Outcome:
        state = self._state
        step = run.resume(ladder=state)
        self._models = Models(self.config, self._inputs, self._world, state.first)
        on_resume(step)
        self._has_new_data = state.data != self._inputs.fingerprints["train"]
        if state.trials:
            log.info("Continuing from step %d, after %s.", step, WORDS[state.trials[-1].stage])
            self._clock.go_on_from(state.seconds.get("spent", 0.0))
        with closing(
            MetricsWriter(run, self._world, self.config.tensorboard, step, self._inputs.own.observe)
        ) as writer:
            tried = len(state.trials)
            with closing(self):
                self._climb(run, writer)
                if self._inputs.own and len(state.trials) > tried:  # The last validation runs that code again.
                    self._save(run)
                outcome = self._outcome(writer)
            writer.raise_any_failure()
            return outcome

    def _may_go_on(self, run: Run, writer: MetricsWriter) -> bool:
        """Between two stages."""
        try:
            writer.raise_any_failure()
        except OwnCodeError:
            self._save(run)
            raise
        if writer.is_told_to_stop:
            self._state.passed |= dict.fromkeys([*self._state.ahead, "all_images"], "the observer has ended the run")
            self._state.ahead = []
        return not writer.is_told_to_stop

    def _record(self, trial: Trial, writer: MetricsWriter | None = None) -> None:
        self._state.trials.append(trial)
        if trial.figure is None:
            return
        if writer:
            writer.note(trial.step, stage=trial.stage, **{f"held_out_{self._metric.name}": trial.figure})
        verdict = ", which is better" if trial.is_kept else ", so the model before stays"
        verdict = verdict if len(self._state.trials) > 1 else ""
        pooling = "" if trial.pooling == "own" else " and features of earlier stages"
        log.info(
            "With %s%s: %s %s on held-out training images%s.",
            WORDS[trial.stage], pooling, self._metric.name, figure(trial.figure), verdict,
        )  # fmt: skip

    def _save(self, run: Run, loop: Loop | None = None) -> bool:
        state = self._state
        state.loop, state.seconds["spent"] = loop.state_dict() if loop else None, self._clock.spent()
        step = loop.span.first + loop.done if loop else state.step
        return run.save(step, ladder=state, **self._so_far(loop).as_state())

    def _so_far(self, loop: Loop | None) -> SavedModel:
        assert self._state.best
        return self._models.saved(self._state.best)

    def _final(self) -> Conclusion:
        best, untrained = self._state.best, self._untrained
        assert best
        is_alike = best.spec.options == Variant(untrained.objective.spec.to_metadata()).spec.options
        built = self._models.build(best, untrained.model if is_alike else None)
        return Conclusion(built.model, built.objective, self.config, self._inputs, self._world)

    def _training_features(self, final: Conclusion) -> Neighbours | None:
        """If the ladder has them for less than a pass of the final model."""
        return None

    def _outcome(self, writer: MetricsWriter) -> Outcome:
        state = self._state
        assert state.best
        # The last blocks may have been passed over at one size, and tuned at the other.
        tried = {each.stage for each in state.trials}
        passed = {name: objection for name, objection in state.passed.items() if name not in tried}
        for objection in dict.fromkeys(passed.values()):
            stages = [WORDS[name].removeprefix("with ") for name, each in passed.items() if each == objection]
            log.info("Not trying %s: %s.", ", nor ".join(stages), objection)
        final = self._final()
        outcome, evaluation = final.outcome(
            self._models.saved(state.best), state.step, lambda: self._training_features(final)
        )
        writer.note(state.step, **figures_of(evaluation, self._inputs.task.metrics, "val", "Final model"))
        for note in evaluation.notes:
            log.warning("%s", note)
        details = {"stages": [each.in_summary() for each in state.trials], "not_tried": passed}
        return replace(outcome, details=details)
