"""Pictures with boxes or masks drawn on them."""

import colorsys
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

from visgraft.core.rng import derive_seed
from visgraft.core.sample import Pixels

_LONGEST_CAPTION = 40
_LINE, _GAP = 22, 6
_GOLDEN_SHARE = 0.381966


def draw_boxes(pixels: Pixels, boxes: ArrayLike, names: Sequence[str], scores: ArrayLike | None = None) -> Image.Image:
    """A copy of the image with each x1, y1, x2, y2 box and its name. A name has one colour in every picture."""
    picture = Image.fromarray(np.array(pixels))
    canvas = ImageDraw.Draw(picture)
    line = max(1, round(max(picture.size) / 320))
    font = ImageFont.load_default(max(10, 6 * line))
    captions = [" ".join(name.split())[:_LONGEST_CAPTION] for name in names]
    if scores is not None:
        captions = [f"{name} {score:.2f}" for name, score in zip(captions, np.asarray(scores).tolist(), strict=True)]
    # The first box comes last, so that the likeliest lies on top.
    drawn = list(zip(np.reshape(boxes, (-1, 4)).tolist(), map(_colour, names), captions, strict=True))[::-1]
    for (left, top, right, bottom), colour, _ in drawn:
        canvas.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=colour, width=line)
    for (left, top, _, _), colour, caption in drawn:
        *_, width, height = canvas.textbbox((line, 0), caption, font)
        left, top = max(0, min(left, picture.width - width - line)), max(0, top - height - line)
        canvas.rectangle((left, top, left + width + line, top + height + line), fill=colour)
        canvas.text((left + line, top), caption, "black", font)
    return picture


def palette(count: int) -> NDArray[np.uint8]:
    """A colour for each class: black for the first, and then hues that lie far from their neighbours'."""
    steps = np.arange(count) - 1
    shades = zip(steps * _GOLDEN_SHARE % 1, 0.9 - 0.3 * (steps // 2 % 2), 1 - 0.3 * (steps // 4 % 2), strict=True)
    colours = np.array([colorsys.hsv_to_rgb(*each) for each in shades]).reshape(-1, 3) * (steps >= 0)[:, None]
    return (255 * colours).round().astype(np.uint8)


def draw_class_map(pixels: Pixels, class_map: NDArray[np.integer], names: Sequence[str]) -> Image.Image:
    """A copy of the image tinted by each pixel's class, with the names of the largest. Unlabelled pixels turn white."""
    colours = np.vstack([palette(len(names)), np.full((1, 3), 255, np.uint8)])
    picture = Image.blend(Image.fromarray(np.array(pixels)), Image.fromarray(colours[class_map]), 0.5)
    canvas, height = ImageDraw.Draw(picture), max(11, round(max(picture.size) / 45))
    counts, font = np.bincount(class_map[class_map >= 0]), ImageFont.load_default(height - 1)
    largest = [label for label in np.argsort(-counts, kind="stable").tolist() if counts[label]]
    for row, label in enumerate(largest[: picture.height // height // 2]):
        caption, top = " ".join(names[label].split())[:_LONGEST_CAPTION], row * height
        canvas.rectangle((0, top, canvas.textlength(caption, font) + 3, top + height), tuple(colours[label].tolist()))
        canvas.text((2, top), caption, "black" if label else "white", font)
    return picture


def draw_panels(title: str, panels: Sequence[tuple[Image.Image, str]]) -> Image.Image:
    """Pictures of one height in a row, with a caption of up to two lines below each."""
    font, height = ImageFont.load_default(_LINE - 8), panels[0][0].height
    width = sum(max(each.width, height) + _GAP for each, _ in panels) + _GAP
    sheet, left = Image.new("RGB", (width, height + 3 * _LINE), "white"), _GAP
    canvas = ImageDraw.Draw(sheet)
    canvas.text((_GAP, 3), " ".join(title.split())[: 4 * _LONGEST_CAPTION], "black", font)
    for picture, caption in panels:
        canvas.rectangle((left - _GAP, _LINE, width, sheet.height), "white")  # It cuts a long caption short.
        sheet.paste(picture, (left, _LINE))
        for row, line in enumerate(caption.rsplit("\n", 1), 1):
            canvas.text((left, row * _LINE + height + 3), " ".join(line.split())[:_LONGEST_CAPTION], "black", font)
        left += max(picture.width, height) + _GAP
    return sheet


def _colour(name: str) -> tuple[int, ...]:
    hue = derive_seed(0, 0, name) / 2**63
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.6, 1.0))
