"""The task `regress`."""

from visgraft.tasks.regress.objective import Regression
from visgraft.tasks.regress.results import RegressPresenter
from visgraft.tasks.task import Metric, Task
from visgraft.tasks.whole_image import WholeImageRecipe


class RegressRecipe(WholeImageRecipe):
    # Any op would falsify some target: a flip an angle, a crop a size, a change of colour an exposure.
    augment = ()
    unusable = (*WholeImageRecipe.unusable, "model.keep_classes")


_ERRORS = (Metric("mae", higher_is_better=False), Metric("rmse", higher_is_better=False))
REGRESS = Task("regress", _ERRORS, RegressRecipe(), Regression, RegressPresenter)
