"""What the names of layers say. This is the field's shared vocabulary; nothing here belongs to one architecture."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

Path = tuple[str, ...]

_SYNONYMS = {
    "shortcut": "downsample downsampling skip identity",
    "cls": "class",
    "pos": "position positional positions",
    "dist": "distill distillation",
    "reg": "register",
    "embed": "embedding embeddings embedder emb embeds",
    "token": "tokens",
    "attn": "attention att mha",
    "mlp": "ffn ff feedforward",
    "out": "o output",
    "in": "input",
    "pre": "before",
    "post": "after",
    "q": "query queries",
    "k": "key keys",
    "v": "value values",
    "dw": "depthwise dwconv",
    "pw": "pointwise pwconv",
    "head": "heads classifier classif classification logits predictor",
    "aux": "auxiliary",
    "scale": "ls gamma lambda",
    "expand": "expansion",
}
_CANONICAL = {other: word for word, others in _SYNONYMS.items() for other in others.split()}

# These say what kind of thing a layer is, which its shape says better, or mean something else in each codebase.
_EMPTY = re.compile(
    r"conv|convolution|norm|normalization|layernorm|bn|ln|linear|dense|fc|affine|proj|projection|to|"
    r"layers?|blocks?|stages?|features|model|net|weight|[a-jl-pr-uw-z]"
)
# A layer that bears one word of a group is never the layer that bears another.
_EXCLUSIVE = (
    frozenset({"cls", "mask", "dist", "reg"}),
    frozenset({"q", "k", "v", "qkv", "out"}),
    frozenset({"pooler", "head"}),
    frozenset({"attn", "mlp"}),
)
_KERNEL_SIZE = r"\d+x\d+"
_NUMBER = re.compile(rf"({_KERNEL_SIZE})|(\d+)([a-z](?![a-z]))?")


@lru_cache(maxsize=2**16)
def tokens(segment: str) -> tuple[str, ...]:
    """Split a segment of a name: "selfAttention_2" gives ("self", "attn", "2")."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", segment).lower()
    found = re.findall(rf"{_KERNEL_SIZE}|\d+|[^\W\d_]+", re.sub("down[ _]sample", "downsample", spaced))
    joined = re.sub(r"\b(q k v|q k|k v)\b", lambda run: run[0].replace(" ", ""), " ".join(map(_canonical, found)))
    return tuple(joined.split())


def _canonical(token: str) -> str:
    return _CANONICAL.get(token, token)


def words(path: Iterable[str]) -> frozenset[str]:
    """The words of a name that tell one layer from another."""
    return frozenset().union(*map(_segment_words, path))


@lru_cache(maxsize=2**16)
def _segment_words(segment: str) -> frozenset[str]:
    return frozenset(token for token in tokens(segment) if not token.isdigit() and not _EMPTY.fullmatch(token))


def contradict(one: Sequence[str], other: Sequence[str]) -> bool:
    """Whether two names end in words that exclude each other, as "cls_token" and "mask_token" do."""
    first, second = words(one[-1:]), words(other[-1:])
    return any(first & group and second & group and not first & second & group for group in _EXCLUSIVE)


@lru_cache(maxsize=2**16)
def counted(segment: str) -> tuple[str, tuple[int, ...]]:
    """A segment's family and its numbers there: "layer10" gives ("layer#", (10,)), "res2b" ("res#", (2, 2))."""
    numbers: list[int] = []

    def take(match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        numbers.append(int(match[2][:18]))
        if match[3]:
            numbers.append(ord(match[3]) - ord("a") + 1)
        return "#"

    return _NUMBER.sub(take, segment.lower()), tuple(numbers)


def template(path: Iterable[str]) -> Path:
    """A name with its numbers blanked."""
    return tuple(counted(segment)[0] for segment in path)


def turn(segment: str) -> float | None:
    """Where a name puts its layer in a block that runs attention and then an MLP, or None if it does not say."""
    said = _segment_words(segment)
    middle = 1.0 if "attn" in said else 3.0 if "mlp" in said else None
    if said & {"pre", "first"} or said == {"in"}:
        return 0.0 if middle is None else middle - 0.5
    if said & {"post", "second", "final", "last"}:
        return 4.0 if middle is None else middle + 0.5
    return middle


def unfolded(path: Path) -> Path:
    """Give flat names their nesting back: "stage2_block1_conv" becomes "stage2_", "block1_", "conv"."""
    return tuple(piece for segment in path for piece in re.split(r"(?<=\d_)(?=.)", segment))


def dotted(path: Iterable[str]) -> str:
    """A name as its author wrote it, with what `unfolded` took apart joined again."""
    return re.sub(r"(?<=\d_)\.", "", ".".join(path))


def spelling(path: Iterable[str]) -> str:
    """A name without case or punctuation, so that "down_sample" is "downsample" and "layers_0" is "layers.0"."""
    text = dotted(path).lower()
    return re.sub(r"(?<!\d)[._-]|[._-](?!\d)", "", text).replace("_", ".").replace("-", ".")


def shared_depth(one: Sequence[str], other: Sequence[str]) -> int:
    """How many leading segments two names have in common."""
    depth = 0
    for first, second in zip(one, other, strict=False):
        if first != second:
            break
        depth += 1
    return depth


def common_depth(paths: Sequence[Path]) -> int:
    """How many leading segments all the names have in common."""
    return shared_depth(min(paths), max(paths))
