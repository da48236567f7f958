import sys

import pytest
from training_support import train

from visgraft.cli.app import main


@pytest.fixture
def visgraft(monkeypatch, capsys):
    """Runs the command in this process, and gives (exit status, standard output, standard error)."""

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["visgraft", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def trained(photos, tmp_path_factory):
    """A finished run, which needs --trust-code. Tests must not change it."""
    return train(photos, tmp_path_factory.mktemp("trained"), "epochs=1").folder
