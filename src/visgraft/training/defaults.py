"""The two ways in which a recipe sets a value. Neither changes one that the user gave."""

from typing import Any

from pydantic import BaseModel


def fill(section: BaseModel, **values: Any) -> None:
    """For settings where None leaves the choice to the recipe."""
    for name, value in values.items():
        if getattr(section, name) is None:
            setattr(section, name, value)


def replace_defaults(section: BaseModel, **values: Any) -> None:
    """For settings where None, or nothing, is a choice that a user can make."""
    for name, value in values.items():
        if name not in section.model_fields_set:
            setattr(section, name, value)
