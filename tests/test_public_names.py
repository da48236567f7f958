import ast
from pathlib import Path

import visgraft


def test_every_public_name_loads_and_is_known_to_type_checkers():
    stub = ast.parse(Path(visgraft.__file__).with_suffix(".pyi").read_text())
    declared = {name.name: node.module for node in stub.body if isinstance(node, ast.ImportFrom) for name in node.names}
    assert declared.keys() == set(visgraft.__all__)
    for name, module in declared.items():
        value = getattr(visgraft, name)
        assert getattr(value, "__module__", "visgraft") == module
