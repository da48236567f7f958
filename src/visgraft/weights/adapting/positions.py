"""Tables of positions for another image size, or with rows for other tokens."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

from torch import nn

from visgraft.weights.adapting.rows import entry_of
from visgraft.weights.matching.match import Pair
from visgraft.weights.matching.refusal import Refusal
from visgraft.weights.matching.words import words
from visgraft.weights.steps import Entry, combined, grid_of, step

MOST_LEADING_TOKENS = 8
# The order in which they stand before the patches.
_TOKENS = ("cls", "dist", "reg")


class _Table(NamedTuple):
    """The rows for tokens, and then a grid."""

    leading: int
    height: int
    width: int


def has_other_grid(pair: Pair, model: nn.Module, aspect: float | None) -> bool:
    """Whether the two tables differ in size, or in shape alone, as 14x14 and 7x28 do. `aspect` is the file's."""
    old, new = _rows(pair)
    if prod(pair.source.parts["weight"][0].shape) != prod(pair.target.parts["weight"][0].shape):
        return True
    if aspect is None or (stated := stated_grid(model)) is None:
        return False
    theirs, ours = set(_readings(old, None, aspect)), set(_readings(new, stated))
    return theirs.isdisjoint(ours) and any(one.leading == other.leading for one in theirs for other in ours)


def fit_positions(
    pair: Pair, pairs: Sequence[Pair], model: nn.Module, aspect: float | None
) -> tuple[list[Entry], list[str]]:
    """The table's entry and those of the tokens that change with it, and notes on both."""
    (source,), (target,) = pair.source.parts["weight"], pair.target.parts["weight"]
    assert target.name is not None
    tokens, width = _tokens(pairs, target.shape[-1]), target.shape[-1]
    starts = [0, *accumulate(prod(token.target.shape) // width for token in tokens)]
    old, new = _read_both(pair, stated_grid(model), starts, aspect)
    notes, entries, steps = [], [], []
    if old.leading != new.leading:
        rows = prod(source.shape) // width
        steps = [step("reshape", rows, width)]
        # A token and its position are added before anything else sees them, so only their sum counts.
        for token, start, stop in zip(tokens, starts, starts[1:], strict=False):
            if stop <= old.leading:
                (theirs,), (ours,) = token.source.parts["weight"], token.target.parts["weight"]
                shaped = step("reshape", *ours.shape)
                own = combined("", [entry_of(theirs)], [shaped])
                position = combined("", [entry_of(source)], [*steps, step("rows", start, stop), shaped])
                entries.append(combined(ours.name or "", [own, position], ["add"], token.reason))
        steps += [step("rows", old.leading, rows)] * bool(old.leading)
        notes.append(
            f"{pair.target.name}: has rows for {new.leading} tokens, and the file's for {old.leading}, "
            "so the tokens hold their own positions"
        )
    if old[1:] != new[1:]:
        steps.append(step("resize", old.leading if old.leading == new.leading else 0, *old[1:], *new[1:]))
        notes.append(f"{pair.target.name}: resized from {old.height}x{old.width} to {new.height}x{new.width} positions")
    if new.leading not in (0, old.leading):
        steps += [step("reshape", new.height * new.width, width), step("pad", new.leading)]
    if not steps or not steps[-1].startswith("resize") or target.shape[::2] != (1, width):
        steps.append(step("reshape", *target.shape))
    return [combined(target.name, [entry_of(source)], steps, pair.reason), *entries], notes


def _tokens(pairs: Sequence[Pair], width: int) -> list[Pair]:
    """The class, distillation and register tokens, if there is no doubt which they are."""
    bare = [
        (pair, words(pair.target.path[-1:]) | words(pair.source.path[-1:]))
        for pair in pairs
        if len(pair.target.tensor_names) == 1 and pair.target.shape[-1] == width
        if not pair.target.tensor_names[0].endswith("weight")
    ]
    kinds = [[pair for pair, said in bare if kind in said and "pos" not in said] for kind in _TOKENS]
    return [] if any(len(kind) > 1 for kind in kinds) else [pair for kind in kinds for pair in kind]


def _rows(pair: Pair) -> list[tuple[int, ...]]:
    """How the vectors of the file's table and of the model's are laid out."""
    shapes = (layer.parts["weight"][0].shape for layer in (pair.source, pair.target))
    return [tuple(size for size in shape[:-1] if size != 1) for shape in shapes]


def _read_both(
    pair: Pair, stated: tuple[int, int] | None, token_counts: Sequence[int], aspect: float | None
) -> tuple[_Table, _Table]:
    old, new = _rows(pair)
    options = [
        (theirs, ours)
        for theirs in _readings(old, None, aspect or 1)
        for ours in _readings(new, stated)
        if theirs.leading == ours.leading or {theirs.leading, ours.leading} <= set(token_counts)
    ]
    # A model that states a grid may have been given the file's own, square or not.
    options += [
        (theirs, ours)
        for theirs in (() if aspect and options else _readings(old, stated))
        for ours in _readings(new, stated)
        if (theirs, ours) not in options and {theirs.leading, ours.leading} <= set(token_counts)
    ]
    same_grid = [(theirs, ours) for theirs, ours in options if theirs[1:] == ours[1:]]
    options = same_grid or [(theirs, ours) for theirs, ours in options if theirs.leading == ours.leading] or options
    if len(options) != 1:
        raise Refusal(
            f"cannot tell how to resize the positions {pair.source} to {pair.target}",
            "Resize them in a `transform`, or build the model for the file's image size.",
        )
    return options[0]


def _readings(sizes: Sequence[int], grid: tuple[int, int] | None, aspect: float = 1) -> Iterator[_Table]:
    """The ways to read a table as some tokens and `grid`, or else a grid whose width over its height is `aspect`."""
    if len(sizes) == 2:
        yield _Table(0, *sizes)
        return
    count = prod(sizes)
    for leading in range(min(MOST_LEADING_TOKENS, count - 1) + 1):
        height, width = grid or grid_of(count - leading, aspect)
        if height * width == count - leading:
            yield _Table(leading, height, width)


def stated_grid(model: nn.Module) -> tuple[int, int] | None:
    """The grid of the first patch embedding, as timm's and transformers' state it."""
    for module in model.modules():
        grid, image, patch = (getattr(module, name, None) for name in ("grid_size", "image_size", "patch_size"))
        if isinstance(grid, tuple | list) and len(grid) == 2:
            return grid[0], grid[1]
        if isinstance(image, tuple | list) and isinstance(patch, tuple | list):
            return image[0] // patch[0], image[1] // patch[1]
    return None
