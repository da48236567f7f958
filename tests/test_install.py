"""The package as a user gets it: built, installed elsewhere, and run far from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.hub
def test_a_built_wheel_holds_the_whole_package_and_its_command(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", tmp_path]
    subprocess.run([*install, ROOT], check=True)

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}

    assert files(tmp_path / "visgraft") == files(ROOT / "src/visgraft")
    assert list(tmp_path.glob("visgraft-*.dist-info/licenses/LICENSE"))
    shown = subprocess.check_output([tmp_path / "bin/visgraft", "--help"], cwd=tmp_path, env={"PYTHONPATH": tmp_path})
    assert b"train" in shown
