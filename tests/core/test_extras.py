import pytest

from visgraft.core.errors import ConfigError
from visgraft.core.extras import require_extra


@pytest.mark.parametrize("module", ["not_installed", "not_installed.part"])
def test_a_missing_package_gets_the_install_command(module):
    with pytest.raises(ConfigError, match=rf'export needs {module}\. Run: pip install "visgraft\[onnx\]"'):
        require_extra("onnx", "export", module)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import its_own_need", "No module named 'its_own_need'"),
        ("from os import gone", "cannot import name 'gone'"),
        ("raise RuntimeError('operator nms does not exist')", "RuntimeError: operator nms does not exist"),
    ],
)
def test_a_broken_package_gives_the_real_cause(tmp_path, monkeypatch, source, cause):
    (tmp_path / "broken_extra.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=f"installed but fails on import.*{cause}"):
        require_extra("onnx", "export", "broken_extra")
