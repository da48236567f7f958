import sys

import pytest

from visgraft.core.errors import ConfigError
from visgraft.core.registry import Registry, import_name


@pytest.fixture
def registry():
    registry = Registry("optimizer")

    @registry.register
    def sgd(parameters, lr, momentum=0.0):
        return parameters, lr, momentum

    @registry.register("open")
    class Open:
        def __init__(self, lr=1, **options):
            self.options = options

    return registry


def test_builds_functions_and_classes(registry):
    assert registry.build("sgd", {"lr": 0.1}, "weights") == ("weights", 0.1, 0.0)
    assert registry.names() == ["open", "sgd"]
    assert "sgd" in registry and "adam" not in registry and [] not in registry


def test_kwargs_are_optional_and_take_anything(registry):
    assert registry.build("open").options == {}
    assert registry.build("open", {"name": 2}).options == {"name": 2}


def test_a_name_can_be_taken_once(registry):
    first = registry.get("sgd")
    with pytest.raises(ConfigError, match="'sgd' is already registered"):
        registry.register(name="sgd")(dict)
    assert registry.get("sgd") is first


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("SGD", {}, r"unknown optimizer 'SGD'\. Did you mean sgd"),
        ("lion", {}, "Choose from open, sgd"),
        ("sgd", {"lr": 1, "momentun": 1}, r"no option 'momentun'\. Did you mean momentum"),
        ("sgd", {}, "missing a required argument: 'lr'"),
        ("sgd", {"lr": 1, "parameters": 2}, "multiple values"),
        ("sgd", ["lr"], "must map names to values"),
    ],
)
def test_mistakes_are_named(registry, name, options, message):
    with pytest.raises(ConfigError, match=message):
        registry.build(name, options, "weights")


def test_a_bug_in_a_factory_is_not_blamed_on_its_options(registry):
    registry.register(lambda: len(1), name="broken")
    with pytest.raises(TypeError):
        registry.build("broken")


def test_imports_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "my_nets.py").write_text("class Net:\n  def make():\n    import my_layers\n    return my_layers.N\n")
    (tmp_path / "my_layers.py").write_text("N = 7\n")
    (tmp_path / "my_typo.py").write_text("\ndef (\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    assert import_name("my_nets:Net.make")() == 7
    with pytest.raises(ConfigError, match=r"my_typo\.py, line 2"):
        import_name("my_typo:net")
    with pytest.raises(ConfigError, match=r"Leave out the \.py"):
        import_name("my_nets.py:Net")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("json", "package.module:attribute"),
        ("nets/mine.py:net", "no file path"),
        ("no_such_module:net", "No module named 'no_such_module'"),
        ("json:lodas", "Did you mean loads"),
    ],
)
def test_import_mistakes_are_named(name, message):
    with pytest.raises(ConfigError, match=message):
        import_name(name)
