"""The choices that turn an image file into 8-bit RGB. Datasets make them; runs, model files and packs keep them."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import index
from typing import Self

from visgraft.core.errors import ConfigError


@dataclass(frozen=True)
class PixelRules:
    """How images that are not plain 8-bit sRGB become so.

    Attributes:
        levels: The values that become black and white in an image of more than 8 bits. None for the range that
            each file declares.
        ground: The grey behind transparency, from 0 to 255.
        profiles: Whether an embedded colour profile is converted to sRGB.
        revision: 1 reads files as the first release did, for the models that it trained.
    """

    levels: tuple[int, int] | None = None
    ground: int = 255
    profiles: bool = True
    revision: int = 2

    def __post_init__(self) -> None:
        if self.levels is not None:
            try:
                black, white = map(index, self.levels)
            except (TypeError, ValueError):
                black = white = 0
            if not -(2**32) < black < white < 2**33:
                raise ConfigError(f"levels is {self.levels!r}. Give a whole number for black, and a higher for white.")
            object.__setattr__(self, "levels", (black, white))
        if not (isinstance(self.ground, int) and 0 <= self.ground <= 255):
            raise ConfigError(f"ground is {self.ground!r}. Give a grey from 0 to 255.")
        if not isinstance(self.profiles, bool):
            raise ConfigError(f"profiles is {self.profiles!r}. Give True or False.")
        if self.revision not in (1, 2):
            raise ConfigError(f"revision is {self.revision!r}. Give 1 or 2.")

    @classmethod
    def from_json(cls, stored: object) -> Self:
        """The rules that `asdict` gave. Raises a ValueError for anything else."""
        if not isinstance(stored, Mapping):
            raise ValueError("the pixel rules are not a mapping")
        try:
            return cls(**stored)
        except (TypeError, ConfigError) as error:
            raise ValueError(f"in the pixel rules, {str(error).partition('. ')[0]}") from error

    def in_words(self) -> str:
        """What is out of the ordinary about the images, in words. Empty if nothing is."""
        parts = [f"values from {self.levels[0]} to {self.levels[1]} become black to white"] if self.levels else []
        return "; ".join(parts + [f"transparency becomes grey {self.ground} of 255"] * (self.ground != 255))


DEFAULT_RULES = PixelRules()
# Of runs and model files that store none.
FIRST_RULES = PixelRules(profiles=False, revision=1)
# Other libraries train on Pillow's `convert("RGB")`, which ignores profiles.
PUBLISHED_RULES = PixelRules(profiles=False)
