"""Images that are not plain 8-bit sRGB."""

import io
import struct
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image, ImageCms, ImageDraw

IMAGES = Path(__file__).parent / "fixtures" / "images"
# Linear Display P3 to linear sRGB, from the two standards' primaries.
_P3_TO_SRGB = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def p3_profile():
    """sRGB's curves with Display P3's primaries, as phones embed."""
    profile = bytearray(srgb_profile())
    for tag, xyz in (
        (b"rXYZ", (0.5151, 0.2412, -0.0011)),
        (b"gXYZ", (0.2920, 0.6922, 0.0419)),
        (b"bXYZ", (0.1571, 0.0666, 0.7841)),
    ):
        (start,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(65536 * value) for value in xyz))
    return bytes(profile)


def p3_as_srgb(colour):
    """By the standards' formulas, with no colour library."""
    shares = np.asarray(colour) / 255
    linear = np.where(shares <= 0.04045, shares / 12.92, ((shares + 0.055) / 1.055) ** 2.4)
    linear = (linear @ _P3_TO_SRGB.T).clip(0, 1)
    return 255 * np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)


def ramp(low, high, dtype=np.uint16):
    return np.tile(np.linspace(low, high, 32), (24, 1)).astype(dtype)


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def drawing(colour, clear=(0, 0, 0, 0)):
    """A square around (12, 12), on a clear ground."""
    image = Image.new("RGBA", (32, 24), clear)
    ImageDraw.Draw(image).rectangle((6, 6, 18, 18), colour)
    return image


def save_classes(root, images, suffix=".png"):
    """Write the images in turn into the classes a and b."""
    for number, image in enumerate(images):
        (folder := root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(folder / f"{number:03}{suffix}")
    return root
