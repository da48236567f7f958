"""Opening and checking the data on several ranks."""

import shutil

from ranks import finish_ranks, start_ranks
from training_support import draw_photos

SCRIPT = """
import sys, visgraft
from visgraft.config.schema import Config
from visgraft.core.errors import DataError
from visgraft.training.inputs import open_inputs

world = visgraft.setup(0, "cpu")
for name in ("same", "absent", "damaged", "other"):
    try:
        print(open_inputs(f"{sys.argv[1]}/{name if world.rank else 'same'}", None, Config(), world).counts["val"])
    except DataError as error:
        print(str(error).splitlines()[0])
"""


def test_a_fault_in_one_machines_copy_ends_every_rank_with_its_cause(tmp_path):
    same = draw_photos(tmp_path / "same", 5)
    (shutil.copytree(same, tmp_path / "damaged") / "red/0.png").write_bytes(b"")
    shutil.copy(same / "red/2.png", shutil.copytree(same, tmp_path / "other") / "red/0.png")
    first, second = (output.splitlines() for _, output, _ in finish_ranks(start_ranks(2, "-c", SCRIPT, str(tmp_path))))
    assert first[0] == second[0] == "3"
    assert "absent does not exist" in second[1] and "cannot be read" in second[2]
    assert first[1:3] == [f"on rank 1: {line}" for line in second[1:3]]
    assert first[3] == second[3] and "rank 1 finds other data" in first[3]
