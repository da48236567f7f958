import json
import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from visgraft.core.documents import MAX_BYTES, parse_yaml, read_document
from visgraft.core.errors import ConfigError


@pytest.fixture
def read(tmp_path):
    def read(content, name="file.yaml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_document(tmp_path / name)

    return read


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 0.0001),
        (".5E3", 500.0),
        ("-.inf", -math.inf),
        ("no", "no"),
        ("on", "on"),
        ("True", True),
        ("010", 10),
        ("0x1F", 31),
        ("10_000", 10000),
        ("2024_01", "2024_01"),
        ("0b11", "0b11"),
        ("=", "="),
        ("1:30", "1:30"),
        ("2024-01-02", "2024-01-02"),
        ("'7'", "7"),
        ("~", None),
        ("", None),
    ],
)
def test_scalars_follow_yaml_1_2(read, text, value):
    found = read(f"key: {text}\n")["key"]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["a.yaml", "a.JSON"])
def test_files_as_windows_saves_them(read, name, encoding):
    assert read('{\r\n"näme": "é"\r\n}\r\n'.encode(encoding), name) == {"näme": "é"}


def test_merges_and_aliases_are_copies(read):
    values = read("a: &a {x: [1], y: 2}\nb: {y: 3, <<: [*a, {x: 9, z: 4}]}\nc: *a\n---\n")
    assert values["b"] == {"x": [1], "y": 3, "z": 4}
    assert values["c"] == values["a"] and values["c"]["x"] is not values["a"]["x"]


def test_an_empty_file_is_none(read):
    assert read("# nothing\n") is None


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(30))
REFUSALS = [
    ("a: 1\nb: 2\na: 3", "file.yaml", "file.yaml, line 3: duplicate key 'a'"),
    ("<<: {z: 0}\na: 1\na: 3", "file.yaml", "line 3: duplicate key 'a'"),
    ("a: !!python/name:os.getcwd", "file.yaml", "line 1: the tag .* is not allowed"),
    ("a:\n\tb: 1", "file.yaml", "line 2: .*spaces, not tabs"),
    ('a: "C:\\data"', "file.yaml", "single quotes"),
    ("a:\n\xa0\xa0b: 1", "file.yaml", "line 2: there is a no-break space"),
    ("a: 1\nb:\xa02\nc: 3", "file.yaml", "Replace the no-break spaces"),
    ("a: *.jpg", "file.yaml", "put it in quotes"),
    ("a: &a [*a]", "file.yaml", "inside its own anchor"),
    ("a: !!binary aGk=", "file.yaml", "the tag .*binary is not allowed"),
    ("a: !!bool maybe", "file.yaml", "must be YAML 1.2"),
    ("a: {{name}}", "file.yaml", "a key cannot be"),
    ("a: 1\n---\nb: 2", "file.yaml", "line 3: a second document"),
    (LAUGHS, "file.yaml", "aliases expand to more than"),
    ("- " * 5000, "file.yaml", "nested more than 100"),
    (b"#" * (MAX_BYTES + 1), "file.yaml", "limit of 1 MiB"),
    (b"[" + b"0," * MAX_BYTES + b"0]", "file.json", "over the limit of 1 MiB"),
    ("- 1\n" * 20_001, "file.yaml", "limit of 20,000 entries"),
    ("[" + "[[[1]]]," * 6000 + "]", "file.yaml", "20,000 entries"),
    ("- - - - - 1\r" * 6000, "file.yaml", "of 20,000 entries"),
    (b"a: caf\xe9\n", "file.yaml", "UTF-8"),
    ('{"a": 1, "a": 2}', "file.json", "duplicate key 'a'"),
    ('{\n"a": 1,\n"b"}', "file.json", "file.json, line 3"),
    ('{"a": 1 // one\n}', "file.json", "at '// one'.*no comments"),
    ("[" * 200 + "]" * 200, "file.json", "nested more than 100"),
    ("[" * 100_000, "file.json", "nested more than 100"),
]


@pytest.mark.parametrize(("content", "name", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_refusals_name_the_cause(read, content, name, message):
    with pytest.raises(ConfigError, match=message):
        read(content, name)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: No such file"):
        read_document(tmp_path / "absent.yaml")


TEXT = st.text(st.characters(max_codepoint=0xD7FF), max_size=8)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=10))
def test_json_is_also_yaml(value):
    assert parse_yaml(json.dumps(value), "text") == value


def test_needs_no_torch():
    code = "import sys, visgraft.core.documents, visgraft.core.registry; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
