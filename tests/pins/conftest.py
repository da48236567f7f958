"""Pins: values that a release produced and that users' stored runs depend on. A pin that fails means broken runs.

Each test file has a JSON file of the same name. To add a pin, write the test and run it on the released code with
RECORD_PINS=1, which stores the values of new tests and never replaces one.
"""

import json
import os

import pytest


@pytest.fixture
def pinned(request):
    """A function that gives this test's stored value. Its argument is today's, and is used only for recording."""
    path, name = request.path.with_suffix(".json"), request.node.name

    def stored(found):
        values = json.loads(path.read_text()) if path.exists() else {}
        if name not in values and os.environ.get("RECORD_PINS"):
            values[name] = found
            lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
            path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        return values[name]

    return stored
