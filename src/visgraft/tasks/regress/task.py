"""The task `regress`."""

import math

from visgraft.tasks.figures import Metric, Metrics
from visgraft.tasks.losses import l1, mse
from visgraft.tasks.regress.audit import AUDITOR
from visgraft.tasks.regress.objective import Regression
from visgraft.tasks.regress.results import RegressPresenter
from visgraft.tasks.task import Task
from visgraft.tasks.whole_image import WholeImageRecipe


class RegressRecipe(WholeImageRecipe):
    # Any op would falsify some target: a flip an angle, a crop a size, a change of colour an exposure.
    augment = ()
    unusable = (*WholeImageRecipe.unusable, "model.keep_classes")


class _EachTargetAlike(Metric):
    def merit(self, metrics: Metrics) -> float:
        """By the product of the targets' errors: a tenth less counts the same for each, whatever its units."""
        return -sum(math.log(max(each[self.name], math.ulp(0))) for each in metrics["per_target"].values())


_ERRORS = (_EachTargetAlike("mae", higher_is_better=False), Metric("rmse", higher_is_better=False))
# Each fitted head puts the loss on a scale of its own.
REGRESS = Task(
    "regress",
    _ERRORS,
    RegressRecipe(),
    Regression,
    RegressPresenter,
    may_select_by_loss=False,
    auditor=AUDITOR,
    losses={"l1": l1, "mse": mse},
)
