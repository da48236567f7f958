"""Ops from plain data, such as a config's `[HorizontalFlip, {ColorJitter: {brightness: 0.4}}]`, and back."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from visgraft.augment.ops import affine, color, compose, crop, erase, mix, policy, resize, scale
from visgraft.augment.ops.base import Op
from visgraft.augment.ops.options import is_sequence, listed
from visgraft.augment.presets import PRESETS
from visgraft.core.errors import ConfigError, PipelineError, suggest
from visgraft.core.plugins import registry_for
from visgraft.core.registry import Registry

MAX_OPS = 500
MAX_NESTING = 16

OPS = Registry("op")

for _module in (affine, color, compose, crop, erase, mix, policy, resize, scale):
    for _name, _value in vars(_module).items():
        _is_own = isinstance(_value, type) and _value.__module__ == _module.__name__
        if _is_own and not _name.startswith("_") and _value not in (affine.Warping, compose.Call):
            OPS.register(_value)
for _preset in PRESETS.values():
    OPS.register(_preset)

_FORMS = "Write it as HorizontalFlip, {HorizontalFlip: {p: 0.3}} or {name: HorizontalFlip, p: 0.3}."


def build_ops(entries: Iterable[Any], defaults: Mapping[str, Any], *, trust_code: bool = True) -> list[Op]:
    """Build each entry, which names an op, a preset, or a user's factory of ops or function of an image.

    `defaults` describe the model's input (`size`, `max_size`, `interpolation`), and go to the ops that frame images.
    Without `trust_code`, "package.module:name" is refused.
    """
    try:
        return _Builder(defaults, trust_code).build(list(entries), 0)
    except ConfigError as error:
        raise PipelineError(str(error)) from error


class _Builder:
    def __init__(self, defaults: Mapping[str, Any], trust_code: bool) -> None:
        self._defaults, self._trust_code = defaults, trust_code
        self._count = 0

    def build(self, entries: Any, depth: int) -> list[Op]:
        if depth > MAX_NESTING:
            raise PipelineError(f"the ops are nested more than {MAX_NESTING} levels deep. Flatten them.")
        ops: list[Op] = []
        # An empty list costs a draw too, so it counts.
        self._add_to_count(max(len(listed(entries)), 1))
        for entry in listed(entries):
            ops += self._build_entry(entry, depth)
        return ops

    def _add_to_count(self, count: int) -> None:
        self._count += count
        if self._count > MAX_OPS:
            raise PipelineError(f"the pipeline has more than {MAX_OPS} ops. Leave some out.")

    def _build_entry(self, entry: Any, depth: int) -> tuple[Op, ...]:
        name, given = _name_and_options(entry)
        if ":" in name and name not in OPS and not self._trust_code:
            raise PipelineError(f"the op {name!r} would import code. If you trust it, pass trust_code=True.")
        registry = registry_for(name, OPS)
        factory = registry.get(name)
        parameters = _parameters(factory)
        options = dict(given) if isinstance(given, Mapping) else {next(iter(parameters), "value"): given}
        if factory is compose.RandomApply and "ops" in options:
            options["ops"] = self.build(options["ops"], depth + 1)
        elif factory is compose.RandomChoice and "choices" in options:
            options["choices"] = [self.build(choice, depth + 1) for choice in listed(options["choices"])]
        filled = self._defaults_for(factory, parameters, options) | options
        if _is_image_function(factory, parameters, filled):
            return (compose.Call(_with_options(name, factory, list(parameters)[1:], options)),)
        return compose.as_ops(registry.build(name, filled))

    def _defaults_for(self, factory: Any, parameters: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
        # Their `interpolation` is a warp's, and their `max_size` a crop's: neither is the model's.
        if isinstance(factory, type) and issubclass(factory, affine.Warping | crop.RandomSizeCrop):
            return {}
        defaults = {name: value for name, value in self._defaults.items() if name in parameters}
        # The cap on the longer side suits only the shorter side that came with it.
        if "size" in options or "sizes" in options:
            defaults.pop("max_size", None)
        return defaults


def _name_and_options(entry: Any) -> tuple[str, Any]:
    if isinstance(entry, str):
        return entry, {}
    if isinstance(entry, Mapping):
        options = dict(entry)
        if isinstance(name := options.pop("name", None), str):
            return name, options
        if len(entry) == 1 and options:
            [(name, given)] = options.items()
            return str(name), {} if given is None else given
    raise PipelineError(f"{entry!r:.120} does not name one op. {_FORMS}")


def _parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(factory).parameters
    except ValueError:  # Compiled functions may state no signature.
        return {"image": inspect.Parameter("image", inspect.Parameter.POSITIONAL_ONLY)}


def _is_image_function(factory: Any, parameters: Mapping[str, inspect.Parameter], options: Mapping[str, Any]) -> bool:
    """A function whose first argument is still open once the options are filled in is waiting for an image."""
    first = next(iter(parameters.values()), None)
    if isinstance(factory, type) or first is None or first.name in options:
        return False
    return first.default is first.empty and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)


def _with_options(name: str, function: Any, takes: list[str], options: Mapping[str, Any]) -> Callable[..., Any]:
    parameters = _parameters(function)
    has_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for key in options:
        if key not in takes and not has_any:
            raise PipelineError(f"the op {name!r} has no option {key!r}.{suggest(str(key), parameters)}")
    for each in map(parameters.__getitem__, takes):
        is_named = each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        if is_named and each.default is each.empty and each.name not in (*options, "rng"):
            raise PipelineError(f"the op {name!r} needs the option {each.name!r}.")
    return partial(function, **options) if options else function


def describe_ops(ops: Iterable[Op]) -> list[dict[str, Any]]:
    """The entries from which `build_ops` makes the same ops."""
    names = {OPS.get(name): name for name in OPS.names() if isinstance(OPS.get(name), type)}

    def entry(op: Op) -> dict[str, Any]:
        if isinstance(op, compose.Call):
            raise PipelineError(
                f"cannot save the plain function {getattr(op.function, '__name__', op.function)}: a pipeline file "
                'holds no code. Leave it out, or name it in the file by hand, as "package.module:function".'
            )
        if type(op) not in names:
            raise PipelineError(f"cannot save {type(op).__name__}. Register it first, with augment.OPS.register.")
        options = {key: plain(value, op) for key, value in vars(op).items() if not key.startswith("_")}
        return {names[type(op)]: options}

    def plain(value: Any, owner: Op) -> Any:
        if isinstance(value, Op) and type(owner) in (compose.RandomApply, compose.RandomChoice):
            return entry(value)
        if is_sequence(value):
            return [plain(item, owner) for item in value]
        if value is None or type(value) in (bool, int, float, str):
            return value
        raise PipelineError(
            f"cannot save {type(owner).__name__}: it holds {value!r:.80}. Keep only numbers, text and lists in its "
            "public attributes."
        )

    return [entry(op) for op in ops]
