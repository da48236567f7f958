"""What `visgraft.train` returns."""

import html
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from visgraft.training.finished import REPORT


@dataclass(frozen=True)
class Result:
    """A finished run: its folder, and the validation metrics of the model in it. A notebook shows it as its report."""

    folder: Path
    metrics: dict[str, Any]

    @property
    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, as `pandas.DataFrame` takes them."""
        path = self.folder / "metrics.jsonl"
        return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []

    def _repr_html_(self) -> str:
        # A frame keeps the report's style from the notebook's.
        page = html.escape((self.folder / REPORT).read_text(encoding="utf-8", errors="replace"))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 45em; border: 0"></iframe>'
