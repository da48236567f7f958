"""The choices that turn an image file into 8-bit RGB. Datasets make them, and runs and model files keep them."""

import math
from dataclasses import dataclass

from visgraft.core.errors import ConfigError


@dataclass(frozen=True)
class PixelRules:
    """How images that are not plain 8-bit sRGB become so.

    Attributes:
        levels: The values that become black and white in an image of more than 8 bits. None for the range that
            each file declares.
        ground: The grey behind transparency, from 0 to 255. None ignores transparency.
        profiles: Whether an embedded colour profile is converted to sRGB.
        revision: 1 reads files as the first release did, for the models that it trained.
    """

    levels: tuple[int, int] | None = None
    ground: int | None = 255
    profiles: bool = True
    revision: int = 2

    def __post_init__(self) -> None:
        if self.levels is not None:
            object.__setattr__(self, "levels", tuple(self.levels))
            if len(self.levels) != 2 or not -math.inf < self.levels[0] < self.levels[1] < math.inf:
                raise ConfigError(f"the levels are {self.levels}. Give black's value, then a higher one for white.")
        if self.ground is not None and not (isinstance(self.ground, int) and 0 <= self.ground <= 255):
            raise ConfigError(f"the ground is {self.ground!r}. Give a grey from 0 to 255.")
        if self.revision not in (1, 2):
            raise ConfigError(f"the pixel rules have the revision {self.revision!r}. Give 1 or 2.")


DEFAULT_RULES = PixelRules()
# Of runs and model files that store none.
FIRST_RULES = PixelRules(profiles=False, revision=1)
# Other libraries' processors call Pillow's `convert("RGB")`, which ignores transparency and profiles.
PUBLISHED_RULES = PixelRules(ground=None, profiles=False)
