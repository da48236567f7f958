"""A plan says where each of a model's tensors comes from. It is data: print it, save it, edit it, apply it."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError
from torch import nn

from visgraft.core.errors import WeightsError
from visgraft.core.files import PathLike
from visgraft.core.outputs import Output
from visgraft.weights.apply import Transform, copy_in, explained, open_source, require_fit
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.steps import Entry
from visgraft.weights.table import printable, summarise, tabulate
from visgraft.weights.target import target_of

Status = Literal["exact", "inferred", "verified"]
Evidence = Literal["output", "consistent", "names"]

_FORMAT = "visgraft weight plan"
_VERSION = 2
_LARGEST_FILE = 256 * 2**20
_EVIDENCE = {"output": "verified by output", "consistent": "consistent", "names": "unverified, matched by name alone"}


@dataclass(frozen=True, kw_only=True, repr=False)
class WeightPlan:
    """How a source's tensors go into a model.

    Attributes:
        source: The source, as the user named it.
        model: The name of the model's class.
        entries: One for each tensor that is loaded: `target`, `sources`, `steps`, `reason`.
        initialised: The model's tensors that stay as initialised: a new head, what was skipped, buffers not found.
        kept: Integer buffers that the source lacks and the model makes for itself, such as BatchNorm's counters.
        unused: The source's tensors that are left over.
        set_aside: The source's entries that are not weights, such as an optimiser's state.
        notes: What was adapted, in words.
        ema: Whether the plan reads the source's averaged weights.
        transformed: Whether the plan reads what a user's `transform` made of the source.
        evidence: "output" if outputs were compared, "consistent" if lesser tests passed, and else "names".
        grounds: What was tested, or why nothing could be, in words.
    """

    source: str
    model: str
    entries: tuple[Entry, ...]
    initialised: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    set_aside: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    ema: bool = False
    transformed: bool = False
    evidence: Evidence = "names"
    grounds: str = ""
    _transform: Transform | None = field(default=None, compare=False)

    @property
    def status(self) -> Status:
        """Whether names settled every pair ("exact"), structure did ("inferred"), or outputs agreed ("verified")."""
        if self.evidence == "output":
            return "verified"
        return "exact" if all(entry.reason in ("name", "rename") for entry in self.entries) else "inferred"

    def __str__(self) -> str:
        loaded, total = len(self.entries), len(self.entries) + len(self.initialised)
        lines = [f"{self.source} into {self.model}: {self.status}, {loaded} of {total} tensors loaded"]
        lines.append(_EVIDENCE[self.evidence] + f": {self.grounds}" * bool(self.grounds))
        lines += tabulate(self.entries)
        groups = {"as initialised": self.initialised, "unused": self.unused, "set aside": self.set_aside}
        lines += [f"{title} ({len(names)}): {summarise(names)}" for title, names in groups.items() if names]
        lines += [f"note: {note}" for note in self.notes]
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        return f"<WeightPlan {self.status}: {len(self.entries)} loaded, {len(self.initialised)} as initialised>"

    def apply(
        self, model: nn.Module, source: Any, *, transform: Transform | None = None, checksum: str | None = None
    ) -> None:
        """Load all of the plan into `model`, or raise `WeightsError` and change nothing."""
        model = target_of(model)
        copy_in(self.entries, model, self._open_for(model, source, transform, checksum), self.notes)

    def _open_for(self, model: nn.Module, source: Any, transform: Transform | None, checksum: str | None) -> Checkpoint:
        """`source` as this plan reads it. Raises unless the plan fits both it and `model`."""
        transform = transform or self._transform
        if self.transformed and transform is None:
            raise WeightsError("the plan was made with a `transform`. Pass the same function again.")
        checkpoint = open_source(source, self.ema, transform, checksum)
        with explained(model, checkpoint):
            require_fit(self.entries, [*self.initialised, *self.kept], model, checkpoint)
        return checkpoint

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the plan as JSON, with one tensor a line. To replace an edited one, pass `overwrite`."""
        content = {name: getattr(self, name) for name in _PlanFile.model_fields if hasattr(self, name)}
        content["entries"] = [asdict(entry) for entry in self.entries]
        lines = []
        for name, value in {"format": _FORMAT, "version": _VERSION, **content}.items():
            text = json.dumps(value)
            if isinstance(value, tuple | list) and value:
                text = "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
            lines.append(f'  "{name}": {text}')
        with Output(path, "WeightPlan.save", overwrite=overwrite).writing() as partial:
            partial.write_bytes(("{\n" + ",\n".join(lines) + "\n}\n").encode())

    @classmethod
    def load(cls, path: PathLike) -> "WeightPlan":
        """Read a plan that `save` wrote, edited or not."""
        try:
            if Path(path).stat().st_size > _LARGEST_FILE:
                raise ValueError(f"it is over {_LARGEST_FILE >> 20} MiB")
            content = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
        except OSError as error:
            raise WeightsError(f"cannot read the plan {path}: {error.strerror}. Check the path.") from error
        except (ValueError, RecursionError) as error:
            raise WeightsError(f"cannot read the plan {path} as JSON: {error}. Correct it or save it again.") from error
        if not isinstance(content, dict) or content.get("format") != _FORMAT:
            raise WeightsError(f"{path} is not a weight plan. Give a file that WeightPlan.save wrote.")
        if isinstance(content.get("version"), int) and content["version"] > _VERSION:
            raise WeightsError(
                f"the plan {path} has version {content['version']}, and this visgraft reads up to {_VERSION}. "
                "Upgrade visgraft."
            )
        if content.get("version") == 1 and content.pop("verified", False):
            content["evidence"] = "output"
        try:
            fields = dict(_PlanFile.model_validate(content))
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"]))
            raise WeightsError(f"the plan {path} has a fault at {place}: {fault['msg']}. Correct it.") from error
        del fields["format"], fields["version"]
        return cls(**fields)


class _PlanFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: str
    version: int
    source: str
    model: str
    ema: bool = False
    transformed: bool = False
    evidence: Evidence = "names"
    grounds: str = ""
    notes: tuple[str, ...] = ()
    entries: tuple[Entry, ...]
    initialised: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    set_aside: tuple[str, ...] = ()


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r} stands twice")
    return dict(pairs)
