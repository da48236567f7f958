import copy
import json
import math
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field

from visgraft import load_config
from visgraft.config import format_config, save_config
from visgraft.core.documents import parse_yaml
from visgraft.core.errors import ConfigError


class Optim(BaseModel):
    lr: float = Field(0.1, gt=0)
    betas: tuple[float, float] = (0.9, 0.99)
    options: dict[str, Any] = {}


class Stage(BaseModel):
    pattern: str


class Job(BaseModel):
    name: str = "job"
    out: Path | None = None
    weights: bool | str = True
    workers: int | Literal["auto"] = "auto"
    freeze: str | list[str] | None = None
    optim: Optim = Optim()
    stages: list[Stage] = []


@dataclass
class Inner:
    rate: float = 1.0
    label: str = ""


@dataclass
class Outer:
    count: int
    inner: Inner = field(default_factory=Inner)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "job.yaml").write_text("name: no\noptim:\n  lr: 1e-4\nstages:\n  - pattern: head\n")
    return tmp_path / "job.yaml"


def test_without_a_schema_keys_are_attributes(file):
    config = load_config(file, ["optim.lr=3e-4", "stages.0.pattern=*.fc", "+optim.betas=[0.8, 0.9]"])
    assert (config.name, config["optim"].lr, config.stages[0].pattern) == ("no", 3e-4, "*.fc")
    assert json.loads(json.dumps(config))["optim"] == {"lr": 3e-4, "betas": [0.8, 0.9]}


def test_nested_writes_hold(file):
    config = load_config(file)
    config.optim.lr = 2
    config.optim.extra = {"deep": {"x": 1}}
    config.optim.extra.deep.x = 5
    assert config["optim"] == {"lr": 2, "extra": {"deep": {"x": 5}}}


@pytest.mark.parametrize("clone", [lambda config: config, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))])
def test_a_missing_key_gives_its_whole_path(file, clone):
    config = clone(load_config(file))
    with pytest.raises(ConfigError, match=r"^there is no setting stages\.0\.patern\. Did you mean pattern\?"):
        _ = config.stages[0].patern
    with pytest.raises(KeyError, match=r"optim\.momentum\. optim has lr"):
        config.optim["momentum"]
    assert not hasattr(config, "absent") and config.get("absent", 3) == 3


def test_without_a_schema_the_file_tells_typos(file, caplog):
    with pytest.raises(ConfigError, match=r"Did you mean lr\? .* \+optim\.lrr=1"):
        load_config(file, ["optim.lrr=1"])
    assert load_config(file, ["data.size=64"]).data.size == 64
    assert "adds a setting" in caplog.text


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("name=007", "007"),
        ("name=1e3", "1e3"),
        ("name=null", "null"),
        ("name=[a]: #b=c", "[a]: #b=c"),
        ("out=2024", Path("2024")),
        ("out=null", None),
        ("weights=false", False),
        ("weights=1", "1"),
        ("workers=4", 4),
        ("workers=auto", "auto"),
        ("freeze=0", "0"),
        ("freeze=[a, b]", ["a", "b"]),
        ("optim={lr: 2}", Optim(lr=2)),
    ],
)
def test_overrides_are_read_by_their_fields_type(file, override, value):
    assert getattr(load_config(file, [override], Job), override.partition("=")[0]) == value


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.beats=1", r"unknown setting optim\.beats\. Did you mean optim\.betas\?"),
        ("lr=1", r"unknown setting lr\. Did you mean optim\.lr\?"),
        ("optim.workers=1", r"optim\.workers\. Did you mean workers\?"),
        ("optim.zzz=1", "optim has lr, betas, options"),
        ("stages.0.patern=x", r"Did you mean stages\.0\.pattern"),
        ("stages=[{}]", r"stages\.0\.pattern is missing"),
        ("stages=[{pattern: 1}]", "put it in quotes"),
        ("stages.1.pattern=x", "stages is a list of 1"),
        ("optim.lr=0", r"job\.yaml with its overrides: optim\.lr is 0: should be greater than 0"),
        ("optim.lr=true", "should be a number"),
        ("optim.lr=0,001", r"optim\.lr is '0,001': should be a valid number"),
        ("optim=sgd", "should be a section"),
        ("workers=many", "workers is 'many': should be a valid integer.*; or should be 'auto'"),
        ("optim.lr.x=1", r"optim\.lr is 0\.0001, not a section"),
        ("optim.lr", r"dotted\.key=value"),
        ("optim.betas=[1,", "cannot read the override"),
    ],
)
def test_errors_give_the_whole_key(file, override, message):
    with pytest.raises(ConfigError, match=message):
        load_config(file, [override], Job)


def test_dataclasses_are_schemas_too():
    assert load_config(None, ["count=2", "inner.label=1.10"], Outer) == Outer(2, Inner(label="1.10"))
    with pytest.raises(ConfigError, match=r"Did you mean inner\.rate"):
        load_config({"count": 1, "inner": {"rat": 2}}, schema=Outer)


def test_open_sections_and_aliases_are_respected():
    class Open(BaseModel):
        model_config = ConfigDict(extra="allow")
        decay: float = Field(0.0, alias="lambda")

    config = load_config({"lambda": 2, "other": 3}, schema=Open)
    assert (config.decay, config.other) == (2, 3)
    assert load_config(None, ["optim.options.any=1"], Job).optim.options == {"any": 1}


def test_a_mapping_is_left_unchanged_and_an_empty_section_takes_defaults():
    values = {"optim": None, "stages": [{"pattern": "a"}]}
    assert load_config(values, ["stages.0.pattern=b"], Job) == Job(stages=[Stage(pattern="b")])
    assert values == {"optim": None, "stages": [{"pattern": "a"}]}


def test_a_file_must_hold_a_mapping(file):
    file.write_text("lr=0.1\n")
    with pytest.raises(ConfigError, match="key: value"):
        load_config(file)


@pytest.mark.parametrize("name", ["saved.yaml", "saved.json"])
def test_a_saved_config_loads_again(tmp_path, name):
    for config in (Job(name="1e3", out=Path("a b"), optim=Optim(lr=1e-7, options={"top": math.inf})), Outer(3)):
        save_config(config, tmp_path / name)
        assert load_config(tmp_path / name, schema=type(config)) == config


def test_printing_keeps_the_order():
    assert format_config({"z": {"b": (1, 2), "a": None}, "a": "x"}) == "z:\n  b: [1, 2]\n  a: null\na: x\n"


TEXT = st.text(max_size=8) | st.text("0123456789.e_-+:<=~ ", max_size=5)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT


@given(st.dictionaries(TEXT, st.recursive(SCALARS, lambda x: st.lists(x) | st.dictionaries(TEXT, x), max_leaves=8)))
@example({"<<": ".5e3", "path": "caf\udce9", "lines": "a\n\x85b "})
def test_printed_values_read_back(values):
    assert parse_yaml(format_config(values).encode(), "text") == values
