"""Judging what does not pair. A file may hold more than the model, but not more in the middle of the network."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

from visgraft.core.errors import first_few
from visgraft.weights.flow import union
from visgraft.weights.matching.layers import Layer, by_signature, subtrees
from visgraft.weights.matching.refusal import Refusal
from visgraft.weights.matching.words import Path, common_depth, counted, dotted, template, tokens, words

_BESIDE_THE_NETWORK = frozenset({"aux", "mask", "decoder", "pooler", "criterion", "loss", "neck", "teacher", "ema"})
_BEFORE_THE_BLOCKS = frozenset({"pre", "stem", "embed", "patch", "pos", "token", "in"})
# What training keeps beside a network, and what acts on its output or belongs to a head.
_BOOKKEEPING = frozenset(
    {"logit", "head", "temperature", "temp", "tau", "queue", "center", "centers", "prototypes", "anchor", "anchors"}
    | {"step", "steps", "epoch", "iter", "iteration", "count", "num", "averaged", "best", "lr", "version", "dummy"}
)
_NORMS = frozenset({"norm", "ln", "layernorm", "rmsnorm"})
# A module with more layers than this, none of them paired, is another network.
_LARGEST_STRAY_MODULE = 4
_ADVICE = "Use the model that the file was made for, or leave {} out with {}."


def require_enough(source: Sequence[Layer], target: Sequence[Layer], namesakes: Mapping[Layer, Layer]) -> None:
    """Refuse unless the file has as many layers of each signature as the model."""
    available = by_signature(source)
    lacking = [
        layer
        for signature, layers in by_signature(target).items()
        if len(layers) > len(available.get(signature, ()))
        for layer in layers
    ]
    if not lacking:
        return
    lacking.sort(key=lambda layer: layer.position)
    unpaired = [layer for layer in lacking if layer not in namesakes or namesakes[layer].signature != layer.signature]
    layer = (unpaired or lacking)[0]
    advice = _ADVICE.format("layers", "`skip`")
    if layer in namesakes and unpaired:
        raise Refusal(_difference(namesakes[layer], layer), advice)
    if 2 * len(namesakes) > len(target) and unpaired:
        raise Refusal(f"the file has nothing for {first_few(layer.name for layer in unpaired)}", advice)
    wanted = sum(other.signature == layer.signature for other in lacking)
    raise Refusal(
        f"the model has {wanted} layer{'s' * (wanted > 1)} like {layer} and the file has "
        f"{len(available.get(layer.signature, ())) or 'none'}",
        advice,
    )


def _difference(source: Layer, target: Layer) -> str:
    if missing := [part.name for role in target.parts if role not in source.parts for part in target.parts[role]]:
        return f"the file has nothing for {first_few(missing)}"
    if extra := [part.name for role in source.parts if role not in target.parts for part in source.parts[role]]:
        return f"the model has no place for {first_few(extra)}"
    return f"the file has {source} where the model has {target}"


def require_harmless(
    source: Sequence[Layer], origin: Mapping[Layer, Layer], *, head_loaded: bool, pruned: bool
) -> None:
    """Refuse if a layer of the file that has no pair runs, or seems to run, before or between those that have.

    `origin` gives the file's layer for each of the model's. `pruned` says that the model has dropped its last blocks.
    """
    used = set(origin.values())
    _require_like_structure(source, used, head_loaded=head_loaded, pruned=pruned)
    upstream = union(layer.use.upstream for layer in used if layer.use)
    left = [layer for layer in source if layer not in used]
    if inside := [layer for layer in left if layer.use and layer.use.turns & upstream]:
        raise _no_place(inside[0].path, inside, "runs inside")
    widths = [layer.shape[0] for layer in origin if len(layer.shape) == 1 or len(layer.shape) == 4]
    if gates := _gates([layer for layer in left if not layer.use], used, widths):
        raise Refusal(
            f"the model has no place for {first_few(map(dotted, gates))}, which seem to act on its stages",
            _ADVICE.format("them", f"skip={[dotted(gate) for gate in gates]}"),
        )


def _gates(left: Sequence[Layer], used: Collection[Layer], widths: Sequence[int]) -> list[Path]:
    """Modules that take the features of a stage and give as many back. `widths` are the model's, as it runs."""
    paired = subtrees(used)
    blocks, root = set(map(template, paired)), common_depth([layer.path for layer in used])
    families: dict[Path, dict[Path, int]] = defaultdict(dict)
    for module, layers in subtrees(left).items():
        # It stands beside the model's own modules, or in a list that does.
        is_beside = module[:-1] in paired or (module[:-2] in paired and module[-1].isdigit())
        is_other = words(module) & {*_BESIDE_THE_NETWORK, "head"} or template(module) in blocks
        if is_beside and not is_other and (width := _kept_width(layers)) in widths:
            families[template(module)][module] = width
    for family, gates in families.items():
        is_among_them = len(family) > root and next(iter(gates))[:root] == next(iter(used)).path[:root]
        # Further off, a detector's neck and heads keep one width too, which may be a stage's by chance.
        if len(set(gates.values())) > 1 or (is_among_them and (len(gates) > 1 or widths[-1] not in gates.values())):
            return sorted(gates)
    return []


def _kept_width(layers: Sequence[Layer]) -> int:
    """The width that a module both takes and gives, or 0 if it has another output, as a head or a decoder has."""
    # Even kernels are those that change the resolution.
    weights = [layer.shape for layer in layers if layer.shape[1:] and all(side % 2 for side in layer.shape[2:])]
    given, taken = ({shape[axis] for shape in weights} for axis in (0, 1))
    return max(taken) if weights and given <= {1, *taken} and max(taken) in given else 0


def _require_like_structure(
    source: Sequence[Layer], used: Collection[Layer], *, head_loaded: bool, pruned: bool
) -> None:
    """Judge what is left over by where its names put it."""
    tree, paired = subtrees(source), subtrees(used)
    root = next(iter(used)).path[: common_depth([layer.path for layer in used])]
    widths = {layer.shape[0] for layer in used if len(layer.shape) == 1} | {
        layer.shape[1] for layer in used if len(layer.shape) > 1
    }
    families: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for module in tree:
        if module and counted(module[-1])[1]:
            families[module[:-1], counted(module[-1])[0]].append(module)
    has_run, upstream = any(layer.use for layer in used), union(layer.use.upstream for layer in used if layer.use)
    later: dict[Path, Path] = {}
    followed: set[Path] = set()
    for family in families.values():
        family.sort(key=lambda module: counted(module[-1])[1])
        later.update(pairwise(family))
        last = max((index for index, module in enumerate(family) if module in paired), default=0)
        # A run that shows a layer to feed none of the paired ones outweighs its number.
        followed.update(each for each in family[:last] if not _runs_aside(tree[each], upstream))
    earlier = {after: before for before, after in later.items()}

    for module, layers in sorted(tree.items()):
        if module in paired or module[:-1] not in paired or len(module) <= len(root):
            continue
        said = words(module[-1:])
        blocks = [module[:depth] for depth in range(len(root) + 1, len(module)) if counted(module[depth - 1])[1]]
        is_midway = head_loaded or any(block in followed for block in (*blocks, module))
        family = families.get((module[:-1], counted(module[-1])[0]), [])
        # A neck stands between the backbone and its head.
        if said & (_BESIDE_THE_NETWORK - {"neck"} if head_loaded else _BESIDE_THE_NETWORK) and not blocks:
            continue
        if earlier.get(module) in paired or module in followed:
            repeats = module in earlier and _signatures(tree[earlier[module]]) == _signatures(layers)
            # A feature extractor ends with a stage, and not within one or within a run of like blocks.
            if is_midway or ((repeats or blocks) and not pruned):
                raise _other_depth(family, paired, tree)
        elif any(member in paired for member in family):
            continue
        elif blocks:
            if is_midway or not (blocks[-1] in later or blocks[-1][-1].endswith("_")):
                raise _no_place(module, layers)
        elif len(layers) <= _LARGEST_STRAY_MODULE:
            is_early = bool(words(module[len(root) :]) & _BEFORE_THE_BLOCKS) and "head" not in words(module)
            # Some networks add their class token only in their last blocks, and lose it with those.
            is_passed = head_loaded or (is_early and not (pruned and "cls" in said))
            if is_passed and any(_width(layer) in widths for layer in layers):
                raise _no_place(module, layers)
            if not has_run and all(_may_act_anywhere(layer, len(root), is_passed) for layer in layers):
                raise _no_place(module, layers)


def _runs_aside(layers: Sequence[Layer], upstream: int) -> bool:
    return all(layer.use and not layer.use.turns & upstream for layer in layers)


def _may_act_anywhere(layer: Layer, depth: int, is_passed: bool) -> bool:
    """Whether it is a lone tensor, such as a slope, an exponent or a table, whose shape says nothing of its place.

    `is_passed` says that the model reaches past it. If not, a last norm, a class token or a matrix may come later.
    """
    name = layer.path[depth:]
    if len(layer.tensor_names) > 1 or words(name) & _BOOKKEEPING:
        return False
    if is_passed:
        return len(layer.shape) == 1 or "free" in layer.signature.roles
    return len(layer.shape) == 1 and not {token for segment in name for token in tokens(segment)} & {*_NORMS, "cls"}


def _width(layer: Layer) -> int:
    return layer.shape[-1] if "free" in layer.signature.roles else layer.shape[0]


def _signatures(layers: Sequence[Layer]) -> Counter[object]:
    return Counter(layer.signature for layer in layers)


def _other_depth(family: Sequence[Path], paired: Collection[Path], tree: Mapping[Path, list[Layer]]) -> Refusal:
    extra = [dotted(module) for module in family if module not in paired]
    if all(module == tree[module][0].path for module in family):
        return Refusal(f"the model has no place for {first_few(extra)}", _ADVICE.format("it", f"skip={extra[:5]}"))
    return Refusal(
        f"{dotted(family[0][:-1]) or 'the top level'} has {len(family)} blocks in the file and "
        f"{len(family) - len(extra)} in the model",
        _ADVICE.format("blocks", "`skip`"),
    )


def _no_place(module: Path, layers: Sequence[Layer], role: str = "seems to be part of") -> Refusal:
    pattern = dotted("*" if segment.isdigit() else segment for segment in module) + "*" * module[-1].endswith("_")
    return Refusal(
        f"the model has no place for {first_few(layers)}, which {role} the file's network",
        _ADVICE.format("it", f"skip={[pattern]}"),
    )
