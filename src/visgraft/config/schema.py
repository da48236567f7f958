"""The settings of `visgraft train`. None stands for a value that the recipe works out."""

import re
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter

# Far above any use. Larger numbers overflow floats and torch's integers.
Count = Annotated[int, Field(ge=1, le=10**12)]
Whole = Annotated[int, Field(ge=0, le=10**12)]
Side = Annotated[int, Field(ge=1, le=16_384)]
_SIDE: TypeAdapter[int] = TypeAdapter(Side)
_SIZE_AS_TEXT = re.compile(r"[0-9]{1,9}( *[xX\N{MULTIPLICATION SIGN},] *[0-9]{1,9})?")
Share = Annotated[float, Field(ge=0, lt=1)]
StageName = Literal["head", "last_blocks", "resolution", "all_layers"]
STAGES: tuple[str, ...] = get_args(StageName)
_UNITS = ("days?", "d", "hours?", "hrs?", "h", "minutes?", "mins?", "m", "seconds?", "secs?", "s")
_UNITS_IN_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Patterns = Annotated[list[str], _ONE_OR_MANY]
# YAML reads a bare false as a boolean, and people write it for "off".
CacheMode = Annotated[
    Literal["auto", "memory", "disk", "off"],
    BeforeValidator(lambda value: ("auto" if value else "off") if isinstance(value, bool) else value),
]


def image_size_of(value: object) -> int | list[int]:
    """One side, or a height and a width: numbers, or text such as "96x288"."""
    if isinstance(value, str) and _SIZE_AS_TEXT.fullmatch(value.strip()):
        sides = [int(side) for side in re.findall("[0-9]+", value)]
        value = sides if len(sides) == 2 else sides[0]
    try:
        if isinstance(value, list | tuple):
            height, width = map(_SIDE.validate_python, value)
            return [height, width]
        return _SIDE.validate_python(value)
    except ValueError:
        raise ValueError("should be a side from 1 to 16384, or a height and a width, such as 96x288") from None


def seconds_of(value: object) -> object:
    """Text such as "90s", "10m", "1h30m" or "1:30:00" as seconds. A bare number is seconds too."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()[:100]
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        return sum(int(number) * unit for number, unit in zip(clock.groups(), (3600, 60, 1), strict=True))
    parts = list(re.finditer(rf"(\d+(?:\.\d+)?|\.\d+) *({'|'.join(_UNITS)}) *", text))
    if parts and "".join(part[0] for part in parts) == text:
        return sum(float(part[1]) * _UNITS_IN_SECONDS[part[2][0]] for part in parts)
    if re.fullmatch(r"-?\d+(\.\d*)?", text):
        return float(text)
    raise ValueError("should be a time such as 90s, 10m, 1h30m or 1:30:00")


def _in_order(stages: list[str]) -> list[str]:
    if "head" not in stages:
        raise ValueError("should hold head, from which the other stages start")
    return [stage for stage in STAGES if stage in stages]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)


class DataSettings(_Section):
    path: str | None = None
    val: str | None = None
    format: str | None = None
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    on_error: Literal["raise", "skip"] = "raise"
    on_change: Literal["refuse", "accept"] = "refuse"
    cache: CacheMode = "auto"
    cache_gib: Annotated[float, Field(ge=0, le=10**9)] | None = None
    offload: bool = False
    path_column: str | None = None
    label_column: str | list[str] | None = None
    split_column: str | None = None
    group_column: str | Literal[False] | None = None
    unlabelled: int | str | list[int | str | list[int]] | None = None

    def columns(self) -> dict[str, Any]:
        """The options that say how the data is read."""
        columns = {"path_column", "label_column", "split_column", "group_column"}
        return self.model_dump(include={"format", "unlabelled", *columns})


class Unfreeze(_Section):
    epoch: Whole
    pattern: str = "*"


class ModelSettings(_Section):
    name: str | None = None
    options: dict[str, Any] = {}
    own_head: bool = False
    pretrained: bool = True
    weights: str | None = None
    weights_ema: bool = False
    checksum: str | None = None
    rename: dict[str, str] = {}
    skip: Patterns = []
    keep_classes: list[Whole] | None = None
    check: bool = True
    fit_head: bool | None = None
    batchnorm: Literal["hold", "update"] | None = None
    freeze: Patterns = []
    freeze_stages: Whole | None = None
    unfreeze: list[Unfreeze] = []


class OptimSettings(_Section):
    name: str = "adamw"
    options: dict[str, Any] = {}
    lr: Annotated[float, Field(gt=0)] | None = None
    lr_scales: dict[str, Annotated[float, Field(gt=0)]] = {}
    weight_decay: Annotated[float, Field(ge=0)] | None = None
    no_decay: Patterns = []
    loss: str | None = None
    loss_options: dict[str, Any] = {}
    schedule: str | None = None
    schedule_options: dict[str, Any] = {}
    warmup: Share = 0.1
    accumulate: Count = 1
    clip: Annotated[float, Field(gt=0)] | None = None
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    class_weights: Literal["none", "sqrt", "balanced"] | None = None
    label_smoothing: Share | None = None


class CheckpointSettings(_Section):
    every_steps: Count | None = None
    every_seconds: Annotated[float, Field(ge=0)] | None = None
    keep: Count = 3


class Config(_Section):
    """docs/configuration.md describes each setting."""

    task: str | None = None
    preset: Literal["probe", "default", "full"] = "default"
    stages: Annotated[list[StageName], _ONE_OR_MANY, AfterValidator(_in_order)] | None = None
    time_limit: Annotated[float, Field(gt=0, le=1e9), BeforeValidator(seconds_of)] | None = None
    epochs: Whole | None = None
    batch_size: Count | None = None
    image_size: Annotated[int | list[int], BeforeValidator(image_size_of)] | None = None
    tile_size: Annotated[int | list[int], BeforeValidator(image_size_of)] | None = None
    framing: Literal["whole", "crop"] | None = None
    early_size: Side | None = None
    early_epochs: Whole | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    drop_last: bool = False
    final_model: Literal["best", "last"] = "best"
    select_by: str | None = None
    patience: Count | None = None
    validate_every: Count = 1
    workers: Annotated[int, Field(ge=0, le=1024)] | None = None
    device: str = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    cpu_bf16: bool = False
    deterministic: bool = False
    compile: bool = False
    tensorboard: bool = False
    save_diff: bool = False
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    augment: Annotated[list[str | dict[str, Any]], _ONE_OR_MANY] | None = None
    optim: OptimSettings = OptimSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
