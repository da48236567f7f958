"""The targets of a batch, from its samples and what was drawn for them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from visgraft.augment.backends import Render
from visgraft.augment.follow import follow
from visgraft.augment.follow_maps import ClassMap, moved_map
from visgraft.augment.mixing import pieces_of
from visgraft.augment.params import LENGTH, OFFSET, SCALED, START, Integers, Pass
from visgraft.core.errors import PipelineError
from visgraft.core.padding import target_of
from visgraft.core.sample import Sample, box_count

Target = dict[str, object]


@dataclass(frozen=True)
class Drawn:
    """A sample without its pixels, the passes that they took, and its class map after those."""

    sample: Sample
    passes: list[Pass]
    class_map: ClassMap | None

    @classmethod
    def of(cls, sample: Sample, passes: Sequence[Pass], position: int) -> Self:
        own, shape = [one_pass.select(slice(position, position + 1)) for one_pass in passes], sample.image.shape
        class_map = None if sample.class_map is None else moved_map(sample.class_map, shape[:2], own)
        return cls(replace(sample, image=np.broadcast_to(np.uint8(0), shape), class_map=None), own, class_map)


def targets_of(drawn: Sequence[Drawn], mosaic: Integers | None, render: Render, keep_slivers: bool) -> list[Target]:
    """Each sample's entry in `Batch.targets`. Whatever a mosaic's target has besides its boxes is its first piece's."""
    if mosaic is None:
        return [target_of(follow(each.sample, each.passes, render, keep_slivers)) for each in drawn]
    if captioned := next((each.sample for each in drawn if each.sample.text is not None), None):
        raise PipelineError(f"{captioned.key} has a caption, which would not describe a mosaic. Leave Mosaic out.")
    pieces: list[list[Sample]] = [[] for _ in drawn]
    for position, partner, (source, length, place) in pieces_of(mosaic):
        cut = Pass.identity(drawn[partner].passes[-1].sizes)
        cut.windows[0][:, [START, LENGTH, SCALED, OFFSET]] = np.stack([source, length, length, -place], axis=1)
        pieces[position].append(follow(drawn[partner].sample, [*drawn[partner].passes, cut], render, False))
    return [_joined(samples) for samples in pieces]


def _joined(pieces: Sequence[Sample]) -> Target:
    """The first piece's target with the boxes of all. A box extra stays if every box has it."""
    target = target_of(pieces[0])
    if not (boxed := [piece for piece in pieces if box_count(piece)]):
        return target
    parts = [target_of(piece) for piece in boxed]
    for name in dict.fromkeys(["boxes", "labels", "masks", *pieces[0].box_extras, *boxed[0].box_extras]):
        target.pop(name, None)
        if all(name in part for part in parts):
            values = [part[name] for part in parts]
            are_tensors = all(isinstance(each, torch.Tensor) for each in values)
            target[name] = torch.cat(values) if are_tensors else [entry for each in values for entry in each]
    return target
