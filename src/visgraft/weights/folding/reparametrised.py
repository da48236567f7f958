"""What `torch.nn.utils` leaves in a file: pruning, weight norm and spectral norm, in their old and new spellings."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch

from visgraft.weights.folding.folded import Folded
from visgraft.weights.matching.refusal import Refusal
from visgraft.weights.steps import step

Shape = tuple[int, ...]


class _Spelling(NamedTuple):
    """The names of a tensor's pieces, with {} for its own. The first piece has its shape."""

    title: str
    pieces: tuple[str, ...]


_PRUNING, _WEIGHT_NORM, _SPECTRAL_NORM = "pruning", "weight norm", "spectral norm"
_NEW = "parametrizations.{}."
_SPELLINGS = (
    _Spelling(_PRUNING, ("{}_orig", "{}_mask")),
    _Spelling(_SPECTRAL_NORM, ("{}_orig", "{}_u", "{}_v")),
    _Spelling(_SPECTRAL_NORM, (_NEW + "original", _NEW + "0._u", _NEW + "0._v")),
    _Spelling(_WEIGHT_NORM, ("{}_v", "{}_g")),
    _Spelling(_WEIGHT_NORM, (_NEW + "original1", _NEW + "original0")),
)
_ANY_ORIGINAL = re.compile(r"(.*\.)?parametrizations\.(\w+)\.(original\d*)")


class _Group(NamedTuple):
    spelling: _Spelling
    owner: str
    leaf: str

    @property
    def name(self) -> str:
        return self.owner + self.leaf

    @property
    def pieces(self) -> list[str]:
        return [self.owner + piece.format(self.leaf) for piece in self.spelling.pieces]


def fold_reparametrised(file: Folded, model: Mapping[str, Shape], left_out: Collection[str]) -> None:
    """Fold each such tensor, unless the model keeps it in pieces too. Then it gets the model's spelling."""
    own = {
        (spelling.title, group.leaf, model[group.pieces[0]]): spelling
        for spelling in _SPELLINGS
        for group in _groups(spelling, model)
    }
    done: set[str] = set()
    for spelling in _SPELLINGS:
        for group in list(_groups(spelling, file)):
            pieces = group.pieces
            if any(piece in left_out or piece in done for piece in pieces) or not (how := _step(group, file)):
                continue
            segments = group.name.split(".")
            is_plain = any(".".join(segments[cut:]) in model for cut in range(max(len(segments) - 1, 1)))
            if is_plain or not (ours := own.get((spelling.title, group.leaf, file.shape(pieces[0])))):
                file.fold(group.name, pieces, how)
                file.notes[f"the file's {spelling.title} is folded into its weights"] = None
                continue
            for piece, name in zip(pieces, group._replace(spelling=ours).pieces, strict=True):
                file.fold(name, [piece])
                done.add(name)
    if not any(_ANY_ORIGINAL.fullmatch(name) for name in model):
        for name in list(file):
            if name not in left_out and (match := _ANY_ORIGINAL.fullmatch(name)):
                plain = (match[1] or "") + match[2]
                file.fold(plain, [name])
                file.problems[plain] = Refusal(
                    f"the file has {name}, but not the function that makes the weight from it",
                    "Call torch.nn.utils.parametrize.remove_parametrizations on its model, and save that.",
                )


def _groups(spelling: _Spelling, names: Collection[str]) -> Iterator[_Group]:
    before, after = spelling.pieces[0].split("{}")
    pattern = re.compile(rf"(.*\.)?{re.escape(before)}(\w+){re.escape(after)}")
    for name in names:
        if name.endswith(after) and (match := pattern.fullmatch(name)):
            group = _Group(spelling, match[1] or "", match[2])
            if all(piece in names for piece in group.pieces):
                yield group


def _step(group: _Group, file: Folded) -> str | None:
    """The step that joins the pieces, or None if their shapes show that the names are chance."""
    main, *others = map(file.shape, group.pieces)
    if group.spelling.title == _PRUNING:
        return "multiply" if others == [main] else None
    if group.spelling.title == _WEIGHT_NORM:
        kept = [axis for axis, size in enumerate(others[0]) if size != 1]
        fits = len(others[0]) in (0, len(main)) and len(kept) < 2 and all(others[0][a] == main[a] for a in kept)
        is_named = "weight" in group.leaf or "parametrizations" in group.pieces[0]
        return "weightnorm" if fits and (is_named or others[0] != main) else None
    weight, left, right = (file[piece].float() for piece in group.pieces)
    axes = [axis for axis, size in enumerate(main) if others == [(size,), (weight.numel() // max(size, 1),)]]
    # A transposed convolution is normalised along its second axis. Only there do the stored vectors belong together.
    for axis in axes[1:]:
        if torch.cosine_similarity(weight.movedim(axis, 0).flatten(1) @ right, left, 0).abs() > 0.9:
            others_too = torch.cosine_similarity(weight.movedim(axes[0], 0).flatten(1) @ right, left, 0).abs() > 0.9
            return step("spectralnorm", axes[0] if others_too else axis)
    return step("spectralnorm", axes[0]) if axes else None
