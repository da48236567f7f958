"""Every task, by name. Nothing else imports their folders."""

from visgraft.core.errors import ConfigError, suggest
from visgraft.tasks.classify.task import CLASSIFY
from visgraft.tasks.detect.task import DETECT
from visgraft.tasks.multilabel.task import MULTILABEL
from visgraft.tasks.regress.task import REGRESS
from visgraft.tasks.segment.task import SEGMENT
from visgraft.tasks.task import Task

TASKS = {task.name: task for task in (CLASSIFY, MULTILABEL, REGRESS, DETECT, SEGMENT)}


def task_named(name: str, origin: str = "the task") -> Task:
    """`origin` says, in an error, where the name stands."""
    if name not in TASKS:
        raise ConfigError(
            f"{origin} is {name!r}, which this visgraft does not know.{suggest(name, TASKS)} It has {', '.join(TASKS)}."
        )
    return TASKS[name]
