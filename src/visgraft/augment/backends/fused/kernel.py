"""The compiled entry point. One call runs a pass over many images, so the GIL is released once for all of them."""

from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit

from visgraft.augment import params
from visgraft.augment.backends.fused.simd import LANES, pointer_to
from visgraft.augment.backends.fused.sweep import Target, canvas_size, render_image


def _compile() -> Any:
    # Numba's cache notices changes to this file and to closure values, but not to the files that it calls into.
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(params.__file__)]
    version = sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:8]
    version_number = int(version, 16)

    def run_pass(
        sources: Any, source_type: Any, extents: Any, windows: Any, flips: Any, bicubic: bool, steps: Any,
        amounts: Any, targets: Any, planar: bool, affine: Any,
    ) -> int:  # fmt: skip
        """`sources` are the addresses of contiguous HWC images like `source_type`; `targets` are of float32 ones."""
        room = 0
        for sample in range(len(sources)):
            slots, pitch = canvas_size(windows[sample], steps[sample])
            room = max(room, (slots + 1) * 3 * pitch)
        scratch = np.zeros(room + 8 * LANES, np.float32)
        for sample in range(len(sources)):
            render_image(
                pointer_to(sources[sample], source_type), extents[sample], windows[sample], flips[sample], bicubic,
                steps[sample], amounts[sample], Target(pointer_to(targets[sample], scratch), planar, affine), scratch,
            )  # fmt: skip
        return version_number

    try:
        return njit(nogil=True, cache=True)(run_pass)
    except RuntimeError:
        # Neither the package's folder nor the user's cache can be written, as in some containers.
        return njit(nogil=True)(run_pass)


run_pass = _compile()
