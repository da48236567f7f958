"""Pairing the layers that names leave open: apply the evidence, strongest first, until all is settled or none helps."""

from collections.abc import Callable, Mapping, Sequence

from visgraft.core.errors import first_few
from visgraft.weights.matching import clues, nesting, order
from visgraft.weights.matching.audit import objections
from visgraft.weights.matching.layers import Layer
from visgraft.weights.matching.partition import Cell, Partition
from visgraft.weights.matching.refusal import Refusal

Evidence = Callable[[Partition], bool]

_EVIDENCE: tuple[Evidence, ...] = (
    clues.split_by_same_segments,
    order.split_by_spelled_order,
    nesting.split_by_nesting,
    clues.split_by_rules,
    clues.split_by_company,
    clues.split_by_words,
    order.split_off_later_layers,
    order.split_off_unused_blocks,
    order.split_by_definition_order,
)
_LONGEST_ADVICE = 8


def pair_layers(
    source: Sequence[Layer], target: Sequence[Layer], named: Mapping[Layer, Layer], *, in_running_order: bool
) -> Partition:
    """Give each of the model's layers one of the file's. `named` holds the pairs that names have settled."""
    partition = Partition(source, target)
    for model_layer, file_layer in named.items():
        partition.split([file_layer], [model_layer], "name")
    evidence = (*_EVIDENCE, order.split_by_creation_order) if in_running_order else _EVIDENCE
    _settle(partition, evidence)
    if partition.open_cells():
        raise _ambiguity(partition, evidence)
    for problem, layers in objections(partition, named):
        rename = dict(_rename(partition.origin[layer], layer) for layer in layers)
        pairs = " and ".join(f"{partition.origin[layer].name} into {layer.name}" for layer in layers)
        raise Refusal(
            f"shapes and order would put {pairs}, but {problem}",
            f"If that is right after all, pass rename={rename}. Otherwise give the right pairs in that form.",
        )
    return partition


def _settle(partition: Partition, evidence: Sequence[Evidence]) -> None:
    while partition.open_cells() and any(split(partition) for split in evidence):
        pass


def _ambiguity(partition: Partition, evidence: Sequence[Evidence]) -> Refusal:
    """Name the first tie, and find a `rename` that settles them all by trying it."""
    cell = _first_tie(partition)
    problem = (
        f"{first_few(layer.name for layer in cell.source)} in the file fit "
        f"{first_few(layer.name for layer in cell.target)} in the model equally well"
    )
    rename: dict[str, str] = {}
    while partition.open_cells() and len(rename) < _LONGEST_ADVICE:
        cell = _first_tie(partition)
        source, target = order.spelled_order(cell.source)[0][0], next(iter(cell.target))
        rename.update([_rename(source, target)])
        partition.split([source], [target], "rename")
        _settle(partition, evidence)
    more = ", and so on" if partition.open_cells() else ""
    return Refusal(problem, f"Say which is which. One way to pair them is rename={rename}{more}.")


def _first_tie(partition: Partition) -> Cell:
    # Weights come first because their norms follow them, and small cells because they lie within one block.
    def rank(cell: Cell) -> tuple[bool, int, int]:
        layer = next(iter(cell.target))
        return len(layer.shape) < 2, len(cell.source), layer.position

    return min(partition.open_cells(), key=rank)


def _rename(source: Layer, target: Layer) -> tuple[str, str]:
    """The entry of `rename` that pairs two layers. Query, key and value have no one name, but their module has."""
    if source.path[-1:] == target.path[-1:] == ("qkv",):
        return source.name.removesuffix(".qkv"), target.name.removesuffix(".qkv")
    return source.name, target.name
