"""The primitives that a backend implements. An op that reduces to them costs no backend code."""

from enum import IntEnum

MAX_CHANNELS = 4
GREY_WEIGHTS = (0.2989, 0.587, 0.114)
# Pixels stay unrounded between steps, so a step that needs whole levels takes floor(value + TO_LEVEL). Resampling
# often gives exact halves; the small excess keeps rounding errors from sending them different ways in two backends.
TO_LEVEL = 0.5037
# A warp's matrix holds whole multiples of 2**-WARP_BITS, so that every backend finds exactly the same pixel.
WARP_BITS = 24
# Noise is the sum of the four bytes of a hash, which is close to normal.
NOISE_MEAN, NOISE_STD = 510.0, 147.8

# A step's arguments, by position.
AMOUNT = 0
RADIUS = 1
MATRIX, BILINEAR = 0, 6
BOX, NOISE_SEED, NOISE = 0, 4, 12
FILL = 8
ARGUMENTS = 16


class Step(IntEnum):
    """What can happen to an image after resampling. No step changes its size.

    Colour steps clamp to 0..255 without rounding, and leave a fourth channel alone.
    """

    NONE = 0
    BRIGHTNESS = 1  # Blend with black by AMOUNT.
    CONTRAST = 2  # Blend with the image's mean grey.
    SATURATION = 3  # Blend with each pixel's grey.
    HUE = 4  # Turn the colour circle by AMOUNT.
    SHARPNESS = 5  # Blend with a 3x3 blur.
    SOLARIZE = 6  # Invert the levels from AMOUNT up.
    POSTERIZE = 7  # Round levels down to multiples of AMOUNT.
    AUTOCONTRAST = 8  # Stretch each channel to 0..255.
    EQUALIZE = 9  # Flatten each channel's histogram.
    BLUR = 10  # A Gaussian with the sigma AMOUNT, cut off at RADIUS, mirrored at the edges.
    WARP = 11  # The 2x3 MATRIX takes an output pixel's (x, y, 1) to source coordinates; outside is FILL.
    ERASE = 12  # Set BOX (top, left, bottom, right) to FILL, plus NOISE times a normal number.


class Filter(IntEnum):
    """How a pass resamples."""

    BILINEAR = 0  # Antialiased, as in Pillow.
    BICUBIC = 1
    PLAIN_BILINEAR = 2  # Not antialiased, as in OpenCV.
    PLAIN_BICUBIC = 3
    NEAREST = 4  # The pixel under the output pixel's corner, as in OpenCV and torchvision.
    NEAREST_EXACT = 5  # The pixel under its centre.
    AREA = 6  # The mean of what it covers.
