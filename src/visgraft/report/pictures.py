"""Pictures that live inside the page."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from PIL import Image

from visgraft.core.console import log
from visgraft.core.sample import Pixels
from visgraft.report.markup import Html, tag

MOST_THUMBNAILS = 24
_THUMBNAIL_SIDE = 240

Facts = Sequence[tuple[str, str]]


class _Images(Protocol):
    def key(self, index: int) -> str: ...

    def image(self, index: int, min_side: int | None = None) -> Pixels: ...


@dataclass(frozen=True)
class Picture:
    """`pixels` are stored at the size given, and are None if the image could not be read. `facts` go below it."""

    pixels: Pixels | None
    key: str
    facts: Facts


def try_picture(draw: Callable[[], Pixels], key: str, facts: Facts) -> Picture:
    """A picture of what `draw` gives, or an empty one if it fails."""
    try:
        return Picture(draw(), key, facts)
    except Exception as error:  # A user's own dataset can raise anything, and no picture is worth a finished run.
        log.warning("the report has no picture of %s: %s", key, error)
        return Picture(None, key, facts)


def thumbnail(images: _Images, index: int, facts: Facts) -> Picture:
    """A small picture of one image of a dataset."""

    def draw() -> Pixels:
        image = Image.fromarray(images.image(index, _THUMBNAIL_SIDE))
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        return np.asarray(image)

    return try_picture(draw, images.key(index), facts)


def data_url(image: Image.Image, kind: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=80, optimize=True)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def draw_gallery(pictures: Sequence[Picture], kind: str = "") -> Html:
    """`kind` is "wide" for one picture a row, or "strips" for rows of small ones."""
    return tag("div", *map(_card, pictures), class_=f"gallery {kind}".strip())


def _card(picture: Picture) -> Html:
    if picture.pixels is None:
        image = tag("div", "could not be read", class_="lost")
    else:
        image = tag("img", src=data_url(Image.fromarray(picture.pixels), "jpeg"), alt=picture.key)
    facts = [tag("div", tag("small", name), " ", tag("bdi", text), title=text) for name, text in picture.facts]
    return tag("figure", image, tag("figcaption", *facts, tag("code", picture.key)))
